/* All the test framework that these programs need, in C or C++. main returns `failures != 0`. */
#pragma once

#include <stdio.h>

static int failures = 0;

static void expect_at(int holds, const char* file, int line, const char* condition) {
  if (holds) return;
  ++failures;
  printf("%s:%d: expected %s\n", file, line, condition);
}

#define EXPECT(...) expect_at(!!(__VA_ARGS__), __FILE__, __LINE__, #__VA_ARGS__)
