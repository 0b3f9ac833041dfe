// kbit preloads this into the mpirun that it starts. Open MPI's mpirun accepts unauthenticated
// control connections on all addresses, even with every rank on one host, and no setting of
// versions 4 and 5 changes that. This `bind` turns the wildcard address into the loopback address.
#include <cstring>

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved names.
extern "C" [[gnu::visibility("default")]] int bind(int socket, const sockaddr* address,
                                                   socklen_t length) noexcept {
  const auto bind_to = [&](const void* target, socklen_t bytes) {
    return static_cast<int>(syscall(SYS_bind, socket, target, bytes));
  };
  if (sockaddr_in ipv4{}; length >= sizeof ipv4 && address->sa_family == AF_INET) {
    std::memcpy(&ipv4, address, sizeof ipv4);
    if (ipv4.sin_addr.s_addr == htonl(INADDR_ANY)) ipv4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return bind_to(&ipv4, sizeof ipv4);
  }
  if (sockaddr_in6 ipv6{}; length >= sizeof ipv6 && address->sa_family == AF_INET6) {
    std::memcpy(&ipv6, address, sizeof ipv6);
    if (IN6_IS_ADDR_UNSPECIFIED(&ipv6.sin6_addr)) ipv6.sin6_addr = in6addr_loopback;
    return bind_to(&ipv6, sizeof ipv6);
  }
  return bind_to(address, length);
}
