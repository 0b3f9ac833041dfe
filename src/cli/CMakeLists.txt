pkg_check_modules(libedit REQUIRED IMPORTED_TARGET libedit)
pkg_check_modules(yaml_cpp REQUIRED IMPORTED_TARGET yaml-cpp)

add_executable(kbit
  answerer.cpp bench.cpp chat.cpp completion.cpp config_file.cpp doctor.cpp eval.cpp help.cpp
  inspect.cpp line_editor.cpp loading.cpp main.cpp module_table.cpp option.cpp output.cpp parser.cpp
  merge.cpp quantize.cpp row_evaluation.cpp run.cpp serve.cpp signals.cpp tokenize.cpp train.cpp
  train_options.cpp)
target_link_libraries(kbit PRIVATE kbit_api kbit_base kbit_server PkgConfig::libedit PkgConfig::yaml_cpp)
