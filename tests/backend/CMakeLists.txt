kbit_tests(SOURCES conformance_test.cpp gptq_test.cpp int16_gemm_test.cpp fallback_test.cpp gpu_test.cpp int8_test.cpp
  moe_test.cpp sampling_test.cpp pruned_argmax_test.cpp training_attention_test.cpp
  LIBRARIES kbit_backend)
add_subdirectory(emulator)

if(NOT KBIT_SANITIZE)
  add_test(NAME Isas.ShareNoCodeThroughTheLinker
    COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/no_shared_symbols.sh $<TARGET_OBJECTS:kbit_kernels>
    COMMAND_EXPAND_LISTS)
endif()
