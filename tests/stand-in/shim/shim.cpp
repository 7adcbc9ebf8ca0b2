// Preloaded into a CPU build of llama.cpp, makes its plain buffers look like the GPUs', both by
// ggml's name for them and to the stand-in driver. llama.cpp still computes on them as before.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct Buffer;

namespace {

template <typename Function>
Function* find(void* library, const char* name) {
    void* symbol = library ? dlsym(library, name) : nullptr;
    if (!symbol) {
        fprintf(stderr, "stand-in: the shim cannot find %s\n", name);
        abort();
    }
    return reinterpret_cast<Function*>(symbol);
}

}  // namespace

extern "C" const char* ggml_backend_buffer_name(Buffer* buffer) {
    const char* name = find<const char*(Buffer*)>(RTLD_NEXT, "ggml_backend_buffer_name")(buffer);
    if (strcmp(name, "CPU") != 0) return name;

    const size_t bytes = find<size_t(Buffer*)>(RTLD_NEXT, "ggml_backend_buffer_get_size")(buffer);
    const char* split = getenv("STAND_IN_SPLIT") ? getenv("STAND_IN_SPLIT") : "0";
    const size_t parts = strlen(split);
    for (size_t part = 0; part < parts && bytes >= parts; part++) {
        char* start = find<char*(Buffer*)>(RTLD_NEXT, "ggml_backend_buffer_get_base")(buffer);
        const size_t from = bytes * part / parts, to = bytes * (part + 1) / parts;
        find<void(void*, size_t, int)>(dlopen(DRIVER, RTLD_NOW), "stand_in_adopt")(start + from, to - from, split[part] - '0');
    }
    return "CUDA0";
}
