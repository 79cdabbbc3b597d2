#include "comm/rendezvous.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cstddef>
#include <cstring>
#include <fstream>
#include <list>
#include <random>

namespace plait::comm {
namespace {

struct Address {
  explicit Address(const std::string& name) {
    const std::string path = "plait-" + name;
    path.copy(socket.sun_path + 1,
              sizeof socket.sun_path - 1);  // a zero in front makes it abstract
    length = offsetof(sockaddr_un, sun_path) + 1 + path.size();
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&socket); }

  sockaddr_un socket = {AF_UNIX, {}};
  socklen_t length;
};

struct Greeting {
  int32_t rank, ranks;
};

// One byte, with room for one descriptor beside it.
struct DescriptorMessage {
  DescriptorMessage() {
    message.msg_iov = &part;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = sizeof control;
  }
  DescriptorMessage(const DescriptorMessage&) = delete;
  DescriptorMessage& operator=(const DescriptorMessage&) = delete;
  ~DescriptorMessage() = default;

  char byte = 0;
  iovec part = {&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message = {};
};

// Not SOCK_SEQPACKET: if the peer sends and closes during a non-blocking read of one, Linux can
// report the end while the message is still queued. A stream does not split messages this small.
Descriptor new_socket() {
  return {socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "making a socket"};
}

bool is_same_user(int connection) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

bool send_descriptor(int connection, int descriptor) {
  DescriptorMessage passed;
  cmsghdr* const header = CMSG_FIRSTHDR(&passed.message);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(sizeof descriptor);
  std::memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
  return sendmsg(connection, &passed.message, MSG_NOSIGNAL) == 1;
}

Descriptor hand_out(const std::string& name, const std::vector<int>& ranks, int64_t bytes,
                    const Timeout& timeout) {
  Descriptor memory(memfd_create("plait", MFD_CLOEXEC), "making shared memory");
  check_system(ftruncate(memory, bytes) == 0, "sizing shared memory");
  std::vector<int> missing(ranks.begin() + 1, ranks.end());
  if (missing.empty()) return memory;

  const Descriptor listener = new_socket();
  const Address address(name);
  const bool is_bound = bind(listener, address.get(), address.length) == 0;
  core::require(is_bound || errno != EADDRINUSE, "name is '", name,
                "', which another group is using");
  check_system(is_bound && listen(listener, SOMAXCONN) == 0, "listening for this host's ranks");
  std::list<Descriptor> guests;
  // Returns whether it is done with the guest.
  const auto serve = [&](const Descriptor& guest) {
    if (!is_same_user(guest)) return true;
    Greeting greeting{};
    const ssize_t size = recv(guest, &greeting, sizeof greeting, 0);
    if (size != sizeof greeting) return size >= 0 || errno != EAGAIN;
    core::require(greeting.ranks == std::ssize(ranks), "size is ", ranks.size(), ", but rank ",
                  greeting.rank, " has it as ", greeting.ranks);
    core::require(std::erase(missing, greeting.rank) == 1, "two processes claim rank ",
                  greeting.rank);
    if (!send_descriptor(guest, memory)) {
      core::fail(PLAIT_RUNTIME_ERROR, "rank ", greeting.rank, " left while joining");
    }
    return true;
  };
  for (Waiter waiter(timeout); !missing.empty(); guests.remove_if(serve)) {
    const int guest = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (guest >= 0) guests.emplace_back(guest, "");
    if (waiter.pause()) waiter.check(missing);
  }
  return memory;
}

Descriptor collect(const std::string& name, const std::vector<int>& ranks, int rank,
                   const Timeout& timeout) {
  Waiter waiter(timeout);
  const auto pause = [&] {
    if (waiter.pause()) waiter.check({ranks[0]});
  };
  const Descriptor connection = new_socket();
  const Address address(name);
  while (connect(connection, address.get(), address.length) != 0) {
    check_system(errno == ECONNREFUSED || errno == EAGAIN || errno == EINTR,
                 "reaching this host's first rank");
    pause();
  }
  if (!is_same_user(connection)) {
    core::fail(PLAIT_RUNTIME_ERROR, "the group '", name, "' belongs to another user");
  }
  const Greeting greeting = {rank, static_cast<int32_t>(ranks.size())};
  send(connection, &greeting, sizeof greeting, MSG_NOSIGNAL);  // a failure shows below
  for (;; pause()) {
    DescriptorMessage passed;
    const ssize_t size = recvmsg(connection, &passed.message, MSG_CMSG_CLOEXEC);
    if (size < 0 && errno == EAGAIN) continue;
    const cmsghdr* const header = size == 1 ? CMSG_FIRSTHDR(&passed.message) : nullptr;
    if (header == nullptr) {
      core::fail(PLAIT_RUNTIME_ERROR, "rank ", ranks[0], " failed or left before it let rank ",
                 rank, " join");
    }
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(header), sizeof descriptor);
    return {descriptor, "receiving shared memory"};
  }
}

}  // namespace

Descriptor share_memory(const std::string& name, const std::vector<int>& ranks, int rank,
                        int64_t bytes, const Timeout& timeout) {
  return rank == ranks[0] ? hand_out(name, ranks, bytes, timeout)
                          : collect(name, ranks, rank, timeout);
}

// Abstract sockets belong to a network namespace. Without /proc, a process is a host of its own.
std::string host_identity() {
  std::string boot;
  struct stat network{};
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot) ||
      stat("/proc/self/ns/net", &network) != 0) {
    return random_name();
  }
  return boot + " " + std::to_string(network.st_ino) + " " + std::to_string(geteuid());
}

std::string random_name() {
  std::random_device random;
  std::string name;
  for (int part = 0; part < 4; ++part) name += std::to_string(random());
  return name;
}

}  // namespace plait::comm
