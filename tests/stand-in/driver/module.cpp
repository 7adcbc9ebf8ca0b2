// Modules and launches. A fatbin is only looked at: its kernels come from a library that was built
// from the same source.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include <list>
#include <string>
#include <vector>

#include "../simt/kernel.h"
#include "driver.h"

struct Function {
    Context* context;
    std::string name;
    const Kernel* kernel;
};

struct Module {
    Context* context;
    std::list<Function> functions;
};

namespace {

constexpr uint32_t FATBIN_MAGIC = 0xBA55ED50;
constexpr unsigned MOST_BLOCKS_YZ = 65535;

unsigned faulty_launches;

const void* find_kernel(const char* path, const char* name) {
    if (!path) return nullptr;
    void* library = dlopen(path, RTLD_NOW);
    if (!library) fprintf(stderr, "stand-in: %s\n", dlerror()), abort();
    return dlsym(library, (std::string("stand_in_") + name).c_str());
}

void log_launch(const Function& function, const dim3& grid) {
    const char* path = getenv("STAND_IN_LAUNCH_LOG");
    FILE* log = path ? fopen(path, "ae") : nullptr;
    if (!log) return;
    fprintf(log, "%s device=%d grid=%ux%ux%u\n", function.name.c_str(), function.context->device, grid.x, grid.y, grid.z);
    fclose(log);
}

}  // namespace

ENTRY cuModuleLoadData(Module** module, const uint32_t* image) {
    Lock lock(driver_mutex);
    REQUIRE(current_context(), INVALID_CONTEXT);
    REQUIRE(reinterpret_cast<uintptr_t>(image) % 8 == 0 && *image == FATBIN_MAGIC, INVALID_IMAGE);
    *module = new Module{current_context(), {}};
    return CUDA_SUCCESS;
}

ENTRY cuModuleUnload(Module* module) {
    Lock lock(driver_mutex);
    REQUIRE(module->context == current_context(), INVALID_CONTEXT);
    delete module;
    return CUDA_SUCCESS;
}

ENTRY cuModuleGetFunction(Function** function, Module* module, const char* name) {
    Lock lock(driver_mutex);
    const void* kernel = find_kernel(getenv("STAND_IN_KERNELS"), name);
    if (!kernel) kernel = find_kernel(DEFAULT_KERNELS, name);
    REQUIRE(kernel, NOT_FOUND);
    module->functions.push_back({module->context, name, static_cast<const Kernel*>(kernel)});
    *function = &module->functions.back();
    return CUDA_SUCCESS;
}

ENTRY cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                     unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream* stream, void** arguments,
                     void** extra) {
    Lock lock(driver_mutex);
    const Kernel* kernel = function->kernel;
    const Launch launch = {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, has_fault("corrupt")};
    const unsigned threads = block_x * block_y * block_z;
    REQUIRE(function->context == current_context(), INVALID_CONTEXT);
    REQUIRE(grid_x > 0 && grid_y > 0 && grid_z > 0 && threads > 0, INVALID_VALUE);
    REQUIRE(grid_y <= MOST_BLOCKS_YZ && grid_z <= MOST_BLOCKS_YZ && threads <= kernel->most_threads, INVALID_VALUE);
    REQUIRE(shared_bytes == 0 && !extra, NOT_SUPPORTED);
    REQUIRE(!has_fault("lost"), LAUNCH_OUT_OF_RESOURCES);
    REQUIRE(!has_fault("launch") || ++faulty_launches % 2 == 1, LAUNCH_OUT_OF_RESOURCES);
    if (has_fault(("skip-" + function->name.substr(0, function->name.find('_'))).c_str())) return CUDA_SUCCESS;

    const char* first = static_cast<const char*>(arguments[0]);
    const std::vector<char> argument(first, first + kernel->argument_bytes);
    const CUresult result = enqueue(stream, [=] { kernel->run(launch, argument.data()); });
    if (result == CUDA_SUCCESS) log_launch(*function, launch.grid);
    return result;
}
