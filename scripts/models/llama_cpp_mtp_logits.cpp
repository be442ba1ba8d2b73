// Prints the logits of llama.cpp's MTP block after each token, as raw f32:
//
//     llama_cpp_mtp_logits MODEL CHAIN_START TOKEN...
//
// Up to the position CHAIN_START the block reads the model's hidden states. After that it reads its
// own, as in a draft. make_tiny_mtp.py builds and runs this.

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "llama-ext.h"
#include "llama.h"

static llama_context* open_context(llama_model* model, int tokens, llama_context_type type) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = tokens;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.ctx_type = type;
    llama_context* context = llama_init_from_model(model, params);
    if (!context) exit(1);
    llama_set_embeddings_nextn(context, true, false);
    return context;
}

// Returns the hidden state that the token leaves. `previous` is empty for the model itself.
static std::vector<float> decode(llama_context* context, llama_token token, llama_pos position,
                                 const std::vector<float>& previous) {
    llama_batch_ext* batch = llama_batch_ext_init(context);
    const int index = llama_batch_ext_add_token(batch, 0, token);
    const llama_pos positions[] = {position, position, position, 0};
    llama_batch_ext_set_pos(batch, index, positions);
    llama_batch_ext_set_output_logits(batch, index, true);
    if (!previous.empty()) llama_batch_ext_set_embd_token(batch, index, {previous.data(), 1, previous.size()});
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) != 0) exit(1);
    llama_batch_ext_free(batch);
    const float* hidden = llama_get_embeddings_nextn_ith(context, index);
    return {hidden, hidden + llama_model_n_embd(llama_get_model(context))};
}

int main(int argc, char** argv) {
    const int count = argc - 3;
    if (count < 1) return 2;
    llama_backend_init();
    llama_model_params params = llama_model_default_params();
    params.load_mtp = true;
    llama_model* model = llama_model_load_from_file(argv[1], params);
    if (!model) return 1;
    llama_context* trunk = open_context(model, count, LLAMA_CONTEXT_TYPE_DEFAULT);
    llama_context* block = open_context(model, count, LLAMA_CONTEXT_TYPE_MTP);

    std::vector<float> previous(llama_model_n_embd(model));
    for (int position = 0; position < count; position++) {
        const llama_token token = atoi(argv[3 + position]);
        previous = decode(block, token, position, previous);
        fwrite(llama_get_logits(block), sizeof(float), llama_vocab_n_tokens(llama_model_get_vocab(model)), stdout);
        if (position < atoi(argv[2])) previous = decode(trunk, token, position, {});
    }
    return 0;
}
