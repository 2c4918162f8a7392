// What the MPI and libfabric test programs share: a check that ends the process, and buffers whose
// every byte can be verified.

#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))

// Exits with status 1 and the printf-style message, unless the condition holds.
#define CHECK_THAT(condition, ...)                          \
    do {                                                    \
        if (!(condition)) {                                 \
            fprintf(stderr, "%s:%d: ", __FILE__, __LINE__); \
            fprintf(stderr, __VA_ARGS__);                   \
            fputc('\n', stderr);                            \
            exit(1);                                        \
        }                                                   \
    } while (0)

#define CHECK(condition) CHECK_THAT(condition, "%s is false", #condition)

#define CHECK_EQUAL(found, expected)                                                         \
    do {                                                                                     \
        long long found_ = (found), expected_ = (expected);                                  \
        CHECK_THAT(found_ == expected_, "%s is %lld, not %lld", #found, found_, expected_);  \
    } while (0)

// Checks that a buffer holds the first `len` bytes of the pattern for `seed`.
#define CHECK_PATTERN(buffer, len, seed)                                                       \
    do {                                                                                       \
        size_t len_ = (len), right_ = pattern_length(buffer, len_, seed);                      \
        CHECK_THAT(right_ == len_, "byte %zu of %zu in %s is wrong", right_, len_, #buffer);   \
    } while (0)

// Checks that `len` bytes are still as `blank` returned them.
#define CHECK_BLANK(buffer, len)                                                               \
    do {                                                                                       \
        for (size_t at_ = 0; at_ < (size_t)(len); at_++)                                       \
            CHECK_THAT((buffer)[at_] == BLANK, "byte %zu of %s was written", at_, #buffer);    \
    } while (0)

enum {
    BLANK = 0xee,
    // How many blank bytes follow each buffer, to show a write past its end.
    GUARD = 64,
};

// Message lengths on both sides of the provider's limits: 512 bytes for an inject, and 64 KiB for a
// message that is sent before it is matched.
static const size_t SIZES[] = {
    0, 1, 8, 511, 512, 513, 1500, 16 * KIB, 64 * KIB - 1, 64 * KIB, 64 * KIB + 1, MIB, 3 * MIB + 5,
};

// The pattern does not repeat, so a piece that arrives at the wrong offset is noticed.
static inline uint8_t pattern_byte(size_t at, uint64_t seed)
{
    uint64_t mixed = (at + (seed << 32) + 1) * 0x9e3779b97f4a7c15;
    return (mixed ^ mixed >> 31) * 0xbf58476d1ce4e5b9 >> 56;
}

// Returns how many bytes at the start of a buffer follow the pattern.
static inline size_t pattern_length(const uint8_t *buffer, size_t len, uint64_t seed)
{
    size_t at = 0;
    while (at < len && buffer[at] == pattern_byte(at, seed))
        at++;
    return at;
}

static inline void fill(uint8_t *buffer, size_t len, uint64_t seed)
{
    for (size_t at = 0; at < len; at++)
        buffer[at] = pattern_byte(at, seed);
}

// Allocates `len` blank bytes and a guard.
static inline uint8_t *blank(size_t len)
{
    uint8_t *buffer = malloc(len + GUARD);
    CHECK(buffer);
    return memset(buffer, BLANK, len + GUARD);
}

// Allocates `len` bytes of the pattern for `seed`, and a guard.
static inline uint8_t *patterned(size_t len, uint64_t seed)
{
    uint8_t *buffer = blank(len);
    fill(buffer, len, seed);
    return buffer;
}
