// Preloaded into a CPU build of llama.cpp, makes its plain buffers look like the first GPU's, both
// by ggml's name for them and to the stand-in driver. llama.cpp still computes on them as before.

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
    if (bytes > 0) {
        void* start = find<void*(Buffer*)>(RTLD_NEXT, "ggml_backend_buffer_get_base")(buffer);
        find<void(void*, size_t)>(dlopen(DRIVER, RTLD_NOW), "stand_in_adopt")(start, bytes);
    }
    return "CUDA0";
}
