// Answers a question, saves the conversation, and follows it up in a new session.
//
//     chat MODEL STATE_FILE QUESTION FOLLOW_UP [DEVICE]
//
// docs/embedding.md says how to build it.

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kvern.h"

enum { MAX_REPLY_TOKENS = 64 };

typedef struct {
    char text[4096];
    size_t length;
} Reply;

static void check(KvernStatus status) {
    if (status != KVERN_OK) {
        fprintf(stderr, "error %" PRId32 ": %s\n", status, kvern_last_error());
        exit(EXIT_FAILURE);
    }
}

static KvernMessage message(const char *role, const char *content, size_t length) {
    return (KvernMessage){
        .size = sizeof(KvernMessage), .role = role, .content = content, .content_length = length};
}

// Prints the text as it comes and keeps it, and cancels when there is no room for more.
static int32_t on_text(void *user_data, const char *text, size_t length) {
    Reply *reply = user_data;
    if (length > sizeof reply->text - reply->length) return 1;
    memcpy(reply->text + reply->length, text, length);
    reply->length += length;
    fwrite(text, 1, length, stdout);
    fflush(stdout);
    return 0;
}

static void answer(const KvernModel *model, KvernSession *session, const KvernMessage *messages,
                   size_t count, Reply *reply) {
    // The first call has no room, and asks only for the length.
    const uint32_t flags = KVERN_CHAT_ADD_GENERATION_PROMPT;
    size_t length = 0;
    KvernStatus status = kvern_chat_tokenize(model, messages, count, flags, NULL, 0, &length);
    if (status != KVERN_BUFFER_TOO_SMALL) check(status);
    uint32_t *prompt = calloc(length, sizeof *prompt);
    check(kvern_chat_tokenize(model, messages, count, flags, prompt, length, &length));

    KvernGenerateOptions options;
    check(kvern_generate_options_init(&options, sizeof options));
    options.temperature = 0;
    options.max_tokens = MAX_REPLY_TOKENS;
    KvernSummary summary = {.size = sizeof summary};
    check(kvern_generate(session, prompt, length, &options, on_text, reply, &summary));
    free(prompt);

    putchar('\n');
    fflush(stdout);
    fprintf(stderr, "prompt: %zu tokens, %zu reused; generated: %zu tokens\n",
            summary.prompt_tokens, summary.reused_tokens, summary.generated_tokens);
}

static KvernSession *new_session(const KvernModel *model, const KvernDevice *device) {
    KvernSessionOptions options;
    check(kvern_session_options_init(&options, sizeof options));
    options.key_type = "kv4";
    options.value_type = "kv4";
    options.context = 1024;
    KvernSession *session = NULL;
    check(kvern_session_new(model, device, &options, &session));
    return session;
}

int main(int argc, char **argv) {
    if (argc != 5 && argc != 6) {
        fprintf(stderr, "usage: chat MODEL STATE_FILE QUESTION FOLLOW_UP [DEVICE]\n");
        return EXIT_FAILURE;
    }
    const char *state_file = argv[2], *question = argv[3], *follow_up = argv[4];
    if (kvern_abi_version() != KVERN_ABI_VERSION) {
        fprintf(stderr, "kvern %s does not have this program's ABI\n", kvern_version());
        return EXIT_FAILURE;
    }

    KvernModel *model = NULL;
    check(kvern_model_open(argv[1], &model));
    KvernDevice *device = NULL;
    check(kvern_device_open(argc == 6 ? argv[5] : "auto", 0, &device));
    KvernDeviceInfo info = {.size = sizeof info};
    check(kvern_device_info(device, &info));
    fprintf(stderr, "device: %s (%s)\n", info.name, info.description);

    KvernMessage messages[3] = {message("user", question, strlen(question))};
    Reply first = {.length = 0}, second = {.length = 0};
    KvernSavedInfo saved = {.size = sizeof saved};

    KvernSession *session = new_session(model, device);
    answer(model, session, messages, 1, &first);
    check(kvern_session_save(session, state_file, &saved));
    check(kvern_session_free(session));
    fprintf(stderr, "saved: %zu tokens in %" PRIu64 " bytes\n", saved.tokens, saved.bytes);

    // An app would do this when it next starts. Only the new turn is computed.
    session = new_session(model, device);
    check(kvern_session_restore(session, state_file, &saved));
    messages[1] = message("assistant", first.text, first.length);
    messages[2] = message("user", follow_up, strlen(follow_up));
    answer(model, session, messages, 3, &second);

    check(kvern_session_free(session));
    check(kvern_device_free(device));
    check(kvern_model_free(model));
    return EXIT_SUCCESS;
}
