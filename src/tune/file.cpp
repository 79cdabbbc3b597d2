#include "tune/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <thread>

#include "core/descriptor.h"

namespace plait::tuner {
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

// On a file beside it, as the file itself is replaced.
Descriptor lock(const fs::path& target) {
  std::error_code ignored;  // opening the lock says what is wrong
  fs::create_directories(target.parent_path(), ignored);
  Descriptor held(open((target.string() + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666),
                  "making its lock");
  const auto deadline = std::chrono::steady_clock::now() + 60s;
  while (flock(held, LOCK_EX | LOCK_NB) != 0) {
    check_system(errno == EWOULDBLOCK || errno == EINTR, "locking it");
    if (std::chrono::steady_clock::now() > deadline)
      core::fail(PLAIT_RUNTIME_ERROR, "another process has held its lock for a minute");
    std::this_thread::sleep_for(2ms);
  }
  return held;
}

void replace(const fs::path& target, std::string_view text) {
  core::require(std::ssize(text) <= kMostBytes, "it would pass the limit of ", kMostBytes,
                " bytes");
  const std::string draft = target.string() + ".draft";
  const Descriptor file(
      open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0666),
      "making its draft");
  if (struct stat old{}; stat(target.c_str(), &old) == 0) fchmod(file, old.st_mode & 0777);
  while (!text.empty()) {
    const ssize_t written = write(file, text.data(), text.size());
    check_system(written >= 0 || errno == EINTR, "writing it");
    text.remove_prefix(std::max<ssize_t>(written, 0));
  }
  check_system(fsync(file) == 0 && rename(draft.c_str(), target.c_str()) == 0, "replacing it");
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
    check_system(access(target.parent_path().c_str(), W_OK) == 0, "looking at its folder");
  });
}

void update_file(const std::string& path, const std::function<void(Contents&)>& change) {
  with_lock(path, [&](const fs::path& target, Contents contents) {
    change(contents);
    replace(target, format(contents));
  });
}

}  // namespace plait::tuner
