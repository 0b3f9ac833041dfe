kbit_library(train_data
  SOURCES batches.cpp dataset.cpp preview.cpp schedule.cpp data/chat_labels.cpp data/messages.cpp
          data/rows.cpp data/shapes.cpp data/stand_in.cpp data/text_labels.cpp data/tokens.cpp
  PUBLIC kbit_text)
