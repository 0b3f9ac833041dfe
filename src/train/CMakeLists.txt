kbit_library(train_data
  SOURCES batches.cpp dataset.cpp preview.cpp schedule.cpp data/chat_labels.cpp data/messages.cpp
          data/rows.cpp data/shapes.cpp data/stand_in.cpp data/text_labels.cpp data/tokens.cpp
  PUBLIC kbit_text)

kbit_library(train
  SOURCES checkpoints.cpp learner.cpp memory.cpp optimizer.cpp optimizer_recipe.cpp paged_file.cpp
          report.cpp run_state.cpp step.cpp timetable.cpp trainer.cpp untrained_tokens.cpp
  PUBLIC kbit_model kbit_train_data)
