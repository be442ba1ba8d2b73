"""A long prompt is computed once, even across a restart."""

from harness import SMOL, ledger, serve

PREFIX_TOKENS = 4000
PAGE_TOKENS = 128


def test_a_shared_prefix_is_reused_before_and_after_a_restart(tmp_path):
    flags = [*SMOL, "-c", "8192", "--slot-save-path", tmp_path]

    def tokenize(server, text):
        return server.call("/tokenize", content=text)["tokens"]

    def complete(server, ending):
        """Returns the reply, and how many of the prefix's tokens were evaluated for it."""
        prompt = prefix + tokenize(server, ending)
        reply = server.call("/completion", prompt=prompt, n_predict=24, temperature=0)
        timings = reply["timings"]
        assert timings["cache_n"] + timings["prompt_n"] == len(prompt)
        return reply, PREFIX_TOKENS - timings["cache_n"]

    with serve(*flags) as server:
        prefix = tokenize(server, ledger(300))[:PREFIX_TOKENS]
        assert len(prefix) == PREFIX_TOKENS
        _, evaluated = complete(server, "\nThe miller was glad, because")
        assert evaluated == PREFIX_TOKENS
        before, evaluated = complete(server, "\nOn the last day")
        assert evaluated <= PAGE_TOKENS
        assert before["content"].strip()
        route = f"/slots/{before['id_slot']}?action=save"
        saved = server.call(route, filename="ledger.bin")
        assert saved["n_written"] == (tmp_path / "ledger.bin").stat().st_size

    with serve(*flags) as server:
        restored = server.call("/slots/0?action=restore", filename="ledger.bin")
        assert restored["n_restored"] == saved["n_saved"] >= PREFIX_TOKENS
        after, evaluated = complete(server, "\nOn the last day")
        assert evaluated <= PAGE_TOKENS
        assert after["content"] == before["content"]
