// Answers a question, printing the text as it comes.
#include <iostream>

#include <kbit/model.h>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: ask MODEL QUESTION\n";
    return 2;
  }
  try {
    kbit::Model model = kbit::Model::load(argv[1]);
    model.chat(kbit::Conversation().add("user", argv[2]), {.max_tokens = 100},
               [](std::string_view piece) { std::cout << piece << std::flush; });
    std::cout << '\n';
  } catch (const kbit::Error& failure) {
    std::cerr << "error: " << failure.what() << '\n';
    return 1;
  }
}
