// NEXT(name) is the function that a preload stands in front of. Define _GNU_SOURCE first.
#include <dlfcn.h>
#include <link.h>
#include <stdbool.h>
#include <string.h>

struct search {
    const char *paths[16];
    size_t count;
};

static inline int note_ggml(struct dl_phdr_info *file, size_t size, void *data) {
    struct search *search = data;
    (void)size;
    bool has_ggml = strstr(file->dlpi_name, "libggml") || strstr(file->dlpi_name, "libllama");
    if (has_ggml) search->paths[search->count++] = file->dlpi_name;
    return search->count == sizeof search->paths / sizeof *search->paths;
}

// A back end is a plug-in, so its functions are not in the global scope. Nor are those of a
// llama.cpp that is itself opened as one.
static inline void *next(const char *name) {
    void *found = dlsym(RTLD_NEXT, name);
    struct search search = {0};
    if (!found) dl_iterate_phdr(note_ggml, &search);
    for (size_t i = 0; !found && i < search.count; i++) {
        found = dlsym(dlopen(search.paths[i], RTLD_LAZY | RTLD_NOLOAD), name);
    }
    return found;
}

#define NEXT(name) ((__typeof__(&name))next(#name))
