#include "server/page/page.h"

#include <string>

#include <page_files.h>

namespace kbit::server {
namespace {

/// The page may load and call only its own server. Trusted Types keep scripts from parsing text as
/// HTML, except through the one policy in markdown.js.
constexpr const char* kContentSecurityPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types entity";

const char* content_type_of(std::string_view name) {
  if (name.ends_with(".html")) return "text/html; charset=utf-8";
  return name.ends_with(".css") ? "text/css; charset=utf-8" : "text/javascript; charset=utf-8";
}

}  // namespace

std::optional<HttpResponse> page_response(std::string_view path) {
  if (!path.starts_with('/')) return {};
  const std::string_view name = path == "/" ? "page.html" : path.substr(1);
  for (const PageFile& file : kPageFiles) {
    if (file.name != name) continue;
    return HttpResponse{200,
                        content_type_of(name),
                        std::string(file.text),
                        {{"Cache-Control", "no-cache"},
                         {"Content-Security-Policy", kContentSecurityPolicy},
                         // A link's host name could carry a chat's text to a DNS server.
                         {"X-DNS-Prefetch-Control", "off"}}};
  }
  return {};
}

}  // namespace kbit::server
