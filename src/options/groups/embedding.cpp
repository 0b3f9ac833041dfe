// The options of embeddings.
#include "options/groups.h"
#include "options/values.h"

namespace kbit::options {

Group pooling_group(std::string& pooling) {
  Group group{"Embeddings"};
  group.add("pooling", one_of("last|mean", pooling),
            "Embed a text as its last token's hidden state, or as the mean over its tokens",
            {.default_text = "the model's sentence-transformers config"});
  return group;
}

Group embed_group(EmbedOptions& o) {
  Group group = pooling_group(o.pooling);
  group.add("prompt-name", text("NAME", o.prompt_name),
            "The model's prompt to put before each text, such as query");
  group.add("prompt", text("TEXT", o.prompt), "A text to put before each text");
  group.add("dimensions", integer(o.dimensions, 1), "Keep only the first N dimensions");
  group.add("normalize", flag(o.normalize), "Scale each embedding to a length of 1",
            {.aliases = {"normalize-embeddings"}});
  group.add("truncate-prompt-tokens", integer(o.truncate_prompt_tokens, -1),
            "Cut longer texts to N tokens; -1 is the most that the model takes");
  group.add("truncation-side", one_of("right|left", o.truncation_side),
            "The end of a text that truncation removes");
  group.add("add-special-tokens", flag(o.add_special_tokens),
            "Let the tokenizer add tokens such as BOS and EOS");
  return group;
}

}  // namespace kbit::options
