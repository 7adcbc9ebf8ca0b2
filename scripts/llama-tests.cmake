# Settings under which the tests' builds of llama.cpp are quick, and share their objects. None of
# them has to do with kvkeep. Pass this file to `cmake -C`.

foreach(language C CXX)
    set(CMAKE_${language}_COMPILER_LAUNCHER "${CMAKE_CURRENT_LIST_DIR}/quick-compiler.sh" CACHE STRING "")
endforeach()
foreach(option GGML_CCACHE GGML_NATIVE LLAMA_ALL_WARNINGS LLAMA_OPENSSL LLAMA_USE_PREBUILT_UI
        LLAMA_BUILD_COMMON LLAMA_BUILD_TOOLS LLAMA_BUILD_EXAMPLES LLAMA_BUILD_TESTS LLAMA_BUILD_APP)
    set(${option} OFF CACHE BOOL "")
endforeach()
foreach(extension SSE42 AVX AVX2 FMA F16C BMI2)
    set(GGML_${extension} ON CACHE BOOL "")
endforeach()
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
set(CMAKE_POSITION_INDEPENDENT_CODE ON CACHE BOOL "")
set(CMAKE_INSTALL_LIBDIR lib CACHE STRING "")
# ggml would report the commit of the repository around the source as its own.
set(GIT_EXE OFF CACHE STRING "")
set(GIT_EXECUTABLE /bin/false CACHE STRING "")
