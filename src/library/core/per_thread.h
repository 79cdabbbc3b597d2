// A thread's own instance of a type.
#pragma once

#include <pthread.h>

#include <new>

namespace plait::core {

// A plain thread_local would be destroyed before the program's atexit handlers and static
// destructors run, and those may call us. This one is made again if it is needed again.
template <class T>
T& per_thread() {
  thread_local T* instance = nullptr;
  if (instance != nullptr) [[likely]]
    return *instance;
  static const pthread_key_t kKey = [] {
    pthread_key_t key{};
    const auto destroy = [](void* held) {
      delete static_cast<T*>(held);
      instance = nullptr;
    };
    if (pthread_key_create(&key, destroy) != 0) throw std::bad_alloc();
    return key;
  }();
  instance = new T();
  pthread_setspecific(kKey, instance);
  return *instance;
}

}  // namespace plait::core
