# The server as upstream releases it: shared libraries, and back ends that are loaded at run time.
# It has the two devices that need no GPU. Pass this file to `cmake -C`, ahead of llama-tests.cmake.

get_filename_component(deps "${CMAKE_CURRENT_LIST_DIR}/../.deps" ABSOLUTE)
foreach(option BUILD_SHARED_LIBS GGML_BACKEND_DL GGML_RPC GGML_VULKAN LLAMA_BUILD_COMMON
        LLAMA_BUILD_TOOLS LLAMA_BUILD_TESTS CMAKE_BUILD_WITH_INSTALL_RPATH)
    set(${option} ON CACHE BOOL "")
endforeach()
# Few of them are built.
set(LLAMA_TOOLS_INSTALL OFF CACHE BOOL "")
set(LLAMA_TESTS_INSTALL OFF CACHE BOOL "")
set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib" CACHE STRING "")
set(GGML_BACKEND_DIR "${deps}/llama/lib" CACHE PATH "")
set(CMAKE_PREFIX_PATH "${deps}/vulkan" CACHE STRING "")
set(Vulkan_GLSLC_EXECUTABLE "${CMAKE_CURRENT_LIST_DIR}/plain-glslc.sh" CACHE FILEPATH "")
