find_package(ZLIB REQUIRED)

kbit_library(train_data
  SOURCES answers.cpp batches.cpp data_record.cpp dataset.cpp preview.cpp rules.cpp schedule.cpp
          split.cpp
          data/chat_labels.cpp data/conversion.cpp data/data_files.cpp data/json_rows.cpp
          data/ledger.cpp data/marks.cpp data/messages.cpp data/rows.cpp data/shape_hints.cpp
          data/shapes.cpp data/stand_in.cpp data/survey.cpp data/table_rows.cpp
          data/text_labels.cpp data/text_source.cpp data/tokens.cpp
  PUBLIC kbit_text
  PRIVATE ZLIB::ZLIB)

kbit_library(train
  SOURCES checkpoints.cpp estimate.cpp learner.cpp loss_plot.cpp memory.cpp model_card.cpp
          optimizer.cpp optimizer_recipe.cpp paged_file.cpp run_state.cpp step.cpp tensorboard.cpp
          timetable.cpp trainer.cpp untrained_tokens.cpp
  PUBLIC kbit_model kbit_train_data)
