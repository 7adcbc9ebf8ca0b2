// A host that knows nothing of llama.cpp. It opens the library that PLUGIN names and runs its
// `main`. OPEN_FLAGS is a number, which is given to dlopen.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    void *plugin = dlopen(getenv("PLUGIN"), atoi(getenv("OPEN_FLAGS")));
    if (!plugin) return fputs(dlerror(), stderr), 2;
    return ((int (*)(int, char **))dlsym(plugin, "main"))(argc, argv);
}
