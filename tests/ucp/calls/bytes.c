/* Payloads. A seed is an offset into one random table, so `pattern(seed + n)` is `pattern(seed)` from byte n on. */
#include "calls.h"

enum { BLANK = 0xff };

static unsigned char table[5 * MIB];

/* No byte is BLANK, and no two in a row are equal, so that even one byte tells the two sides apart. */
void make_patterns(void) {
    uint64_t state = 1;
    for (size_t at = 1; at < sizeof table; at++) {
        state = state * 6364136223846793005u + 1;
        table[at] = (unsigned char)(state >> 58 << 1 | (at & 1));
    }
}

size_t next_size(size_t len) {
    static const size_t sizes[] = {1, 8, 33, 100, 1000, 8192, 8193, 65537, 300001, LARGE};
    for (size_t at = 0; at < COUNT(sizes); at++)
        if (sizes[at] > len) return sizes[at];
    return SIZE_MAX;
}

const unsigned char *pattern(size_t seed) { return table + seed; }

void erase(void *bytes, size_t len) { memset(bytes, BLANK, len); }

/* Has SPARE more blank bytes at its end. */
unsigned char *blank(size_t len) {
    unsigned char *bytes = malloc(len + SPARE);
    CHECK(bytes);
    erase(bytes, len + SPARE);
    return bytes;
}

unsigned char *filled(size_t seed, size_t len) { return memcpy(blank(len), pattern(seed), len); }

int is_blank(const unsigned char *bytes, size_t len) {
    return len == 0 || (bytes[0] == BLANK && memcmp(bytes, bytes + 1, len - 1) == 0);
}

int holds(const void *bytes, size_t seed, size_t len) { return len == 0 || memcmp(bytes, pattern(seed), len) == 0; }

/* Also checks that nothing was written past the end. */
int holds_only(const unsigned char *bytes, size_t seed, size_t len) {
    return holds(bytes, seed, len) && is_blank(bytes + len, SPARE);
}
