#include "tuning/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <thread>
#include <tuple>

#include "core/descriptor.h"

namespace plait::tuning {
namespace {

namespace fs = std::filesystem;
using core::check_system;
using core::Descriptor;
using namespace std::chrono_literals;

// About a hundred thousand entries.
constexpr int64_t kMostBytes = 16 << 20;
constexpr std::string_view kNowhere = "/dev/null";

std::string find_path() {
  for (const auto& [variable, rest] : {std::pair{"PLAIT_TUNING", ""},
                                       {"XDG_CACHE_HOME", "/plait/tuning.txt"},
                                       {"HOME", "/.cache/plait/tuning.txt"}}) {
    const char* const value = std::getenv(variable);
    if (value == nullptr || *value == '\0') continue;
    std::error_code error;  // the process may change its folder later
    const fs::path path = fs::absolute(std::string(value) + rest, error);
    return error ? "" : path.string();
  }
  return {};
}

// Zero if there is no such file.
mode_t permissions_of(const std::string& path) {
  struct stat facts{};
  return stat(path.c_str(), &facts) == 0 ? facts.st_mode & 0777 : 0;
}

// The lock is on a file beside the target, as the target itself is replaced. Another user's can be
// locked though it cannot be written. Where none can be made, nothing can replace the target
// either.
int open_lock(const fs::path& target) {
  const std::string path = target.string() + ".lock";
  int number = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
  if (number >= 0) fchmod(number, permissions_of(path) | permissions_of(target) | 0444);
  if (number >= 0 || errno != EACCES) return number;
  number = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
  if (number < 0) number = open(target.c_str(), O_RDWR | O_CLOEXEC);
  errno = EACCES;
  return number;
}

Descriptor lock(const fs::path& target) {
  std::error_code ignored;  // opening the lock says what is wrong
  fs::create_directories(target.parent_path(), ignored);
  Descriptor held(open_lock(target), "making its lock");
  const auto deadline = std::chrono::steady_clock::now() + 60s;
  while (flock(held, LOCK_EX | LOCK_NB) != 0) {
    check_system(errno == EWOULDBLOCK || errno == EINTR, "locking it");
    if (std::chrono::steady_clock::now() > deadline)
      core::fail(PLAIT_RUNTIME_ERROR, "another process has held its lock for a minute");
    std::this_thread::sleep_for(2ms);
  }
  return held;
}

void write_all(const Descriptor& file, std::string_view text) {
  const auto size = static_cast<off_t>(text.size());
  while (!text.empty()) {
    const ssize_t written = write(file, text.data(), text.size());
    check_system(written >= 0 || errno == EINTR, "writing it");
    text.remove_prefix(std::max<ssize_t>(written, 0));
  }
  check_system(ftruncate(file, size) == 0 && fsync(file) == 0, "writing it");
}

// Returns false if the folder does not let this user do it, as /tmp does not with another's file.
bool replace_by_draft(const fs::path& target, std::string_view text) {
  const std::string draft = target.string() + ".draft";
  unlink(draft.c_str());
  const int number = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (number < 0 && (errno == EACCES || errno == EEXIST)) return false;
  const Descriptor file(number, "making its draft");
  if (struct stat old{}; stat(target.c_str(), &old) == 0) {
    // Only root can keep the owner, and only a member the group.
    if (fchown(file, old.st_uid, old.st_gid) != 0) std::ignore = fchown(file, -1, old.st_gid);
    fchmod(file, old.st_mode & 0777);
  }
  write_all(file, text);
  if (rename(draft.c_str(), target.c_str()) == 0) return true;
  check_system(errno == EPERM, "replacing it");
  unlink(draft.c_str());
  return false;
}

void replace(const fs::path& target, std::string_view text) {
  core::require(std::ssize(text) <= kMostBytes, "it would pass the limit of ", kMostBytes,
                " bytes");
  if (replace_by_draft(target, text)) return;
  const Descriptor file(open(target.c_str(), O_WRONLY | O_CLOEXEC), "opening it");
  // A full disk must fail before any of the old text is gone.
  errno = posix_fallocate(file, 0, std::ssize(text));
  check_system(errno == 0, "making room in it");
  write_all(file, text);
}

// Calls body(target, contents) under the lock. The target is where any link leads.
template <class Body>
void with_lock(const std::string& path, const Body& body) {
  if (path == kNowhere) return;
  core::require(!path.empty(), "there is no tuning file: set PLAIT_TUNING or HOME");
  try {
    read_file(path);  // before a lock is left beside something that is no tuning file
    const fs::path target = fs::weakly_canonical(path);
    const Descriptor held = lock(target);
    body(target, read_file(path));
  } catch (const std::runtime_error& error) {
    core::fail(PLAIT_RUNTIME_ERROR, "cannot write the tuning file ", path, ": ", error.what());
  }
}

}  // namespace

const std::string& tuning_path() {
  static const std::string& path = *new std::string(find_path());  // outlives static destructors
  return path;
}

Contents read_file(const std::string& path) {
  if (path.empty() || path == kNowhere) return {};
  const int number = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // a pipe would block
  if (number < 0 && (errno == ENOENT || errno == ENOTDIR)) return {};
  const Descriptor file(number, "opening it");
  struct stat facts{};
  core::require(fstat(file, &facts) == 0 && S_ISREG(facts.st_mode), "it is not a regular file");
  core::require(facts.st_size <= kMostBytes, "it has ", facts.st_size, " bytes; the limit is ",
                kMostBytes);
  std::string text(facts.st_size, '\0');
  const ssize_t size = read(file, text.data(), text.size());
  check_system(size >= 0, "reading it");
  text.resize(size);
  return parse(text);
}

void require_writable(const std::string& path) {
  with_lock(path, [](const fs::path& target, const Contents& /*contents*/) {
    check_system(
        access(target.c_str(), W_OK) == 0 || access(target.parent_path().c_str(), W_OK) == 0,
        "looking at its folder");
  });
}

void update_file(const std::string& path, const std::function<void(Contents&)>& change) {
  with_lock(path, [&](const fs::path& target, Contents contents) {
    change(contents);
    replace(target, format(contents));
  });
}

}  // namespace plait::tuning
