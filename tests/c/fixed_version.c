// A preload under which every build of llama.cpp names the same source, so that their keys agree.
const char *ggml_version(void) { return "1.0.0"; }
const char *ggml_commit(void) { return "0123abc"; }
