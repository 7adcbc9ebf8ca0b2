# Makes llama.cpp quick to compile, for tests. Pass this file as CMAKE_PROJECT_llama.cpp_INCLUDE.
#
# libllama takes most of the compile time and little of the run time, so it is not optimized. ggml,
# which does the arithmetic, stays as it is.

function(compile_libllama_quickly)
    target_compile_options(llama PRIVATE -O0)
    target_precompile_headers(llama PRIVATE
        <algorithm> <cmath> <functional> <map> <memory> <set> <sstream> <string> <unordered_map>
        <unordered_set> <vector>)
    # This file fills the attention mask, which is quadratic in the length of a prompt.
    set_source_files_properties(src/llama-kv-cache.cpp TARGET_DIRECTORY llama PROPERTIES
        COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
endfunction()

cmake_language(DEFER CALL compile_libllama_quickly)
