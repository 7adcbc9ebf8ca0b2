# A user's project. It takes llama.cpp from the source TREE, or else as an installed package.
cmake_minimum_required(VERSION 3.19)
project(programs C CXX)

if(TREE)
    add_subdirectory("${TREE}" llama.cpp)
else()
    find_package(llama REQUIRED)
endif()

function(add_program name source)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE ${ARGN} m)
    target_compile_definitions(${name} PRIVATE HAS_PROCESS)
    # An installed static libllama does not say that it is C++.
    set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
    # An installed libggml does not know where its back ends are.
    target_link_options(${name} PRIVATE $<$<NOT:$<BOOL:${KVKEEP_TARGET}>>:LINKER:--no-as-needed>)
    # No preload can count the tokens of a static ggml.
    if(NOT BUILD_SHARED_LIBS)
        target_sources(${name} PRIVATE ../c/count.c)
        target_compile_definitions(${name} PRIVATE WRAPPED)
        target_link_options(${name} PRIVATE LINKER:--wrap=ggml_graph_compute)
    endif()
endfunction()

if(KVKEEP_TARGET)
    find_package(kvkeep 0.1 REQUIRED)
    add_program(script ../c/script.c llama ${KVKEEP_TARGET})
    add_program(example ../../examples/restore.c llama ${KVKEEP_TARGET})
    add_program(script-reversed ../c/script.c ${KVKEEP_TARGET} llama)
    add_program(example-reversed ../../examples/restore.c ${KVKEEP_TARGET} llama)
else()
    add_program(script ../c/script.c llama)
endif()
if(TARGET llama-common)
    add_program(script-on-common ../c/script.c llama-common)
endif()
