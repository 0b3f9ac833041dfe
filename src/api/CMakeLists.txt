kbit_library(api
  SOURCES adapter_writer.cpp
          bench.cpp calibration.cpp doctor.cpp evaluate.cpp fit.cpp functional.cpp generate.cpp
          inspect.cpp load.cpp
          model_files.cpp planning.cpp profiling.cpp quantize.cpp questions.cpp tokenizer.cpp
          train.cpp train_held_out.cpp train_measure.cpp train_messages.cpp train_output.cpp
          train_plan.cpp train_preview.cpp train_settings.cpp train_tokens.cpp
          export.cpp export_text.cpp merge.cpp merging.cpp
          devices.cpp gpu_check.cpp model_check.cpp
          dispatcher.cpp served_model.cpp service.cpp
          ranks/adapter_shares.cpp ranks/crew.cpp ranks/follower.cpp ranks/leader.cpp
          ranks/orders.cpp
  PUBLIC kbit_base
  PRIVATE kbit_engine kbit_model kbit_train)
