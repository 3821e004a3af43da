/*
 * The C ABI of a codec for batches at rest, such as one that encrypts them. docs/extending.md shows how to package and
 * check one.
 *
 * A codec is a loadable module that exports trickle_codec(). It is called in every process that writes or reads a
 * batch, a writer's commit included. Call none of the server's functions from these, and let no exception or longjmp
 * out.
 */
#ifndef TRICKLE_CODEC_H
#define TRICKLE_CODEC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Rises when something is added. What exists never changes. */
#define TRICKLE_CODEC_VERSION 1

/* The functions return NULL, or a message in ASCII that outlasts the call and has no secret in it. */
typedef struct TrickleCodec {
    uint32_t version;
    /* The most bytes that encode() adds, up to 65,536. */
    uint32_t max_overhead;
    /* `coded` has room for plain_size + max_overhead bytes. */
    const char *(*encode)(const uint8_t *plain, size_t plain_size, uint8_t *coded, size_t *coded_size);
    /* It must fail unless it can give back exactly the plain_size bytes that were encoded, in any process. */
    const char *(*decode)(const uint8_t *coded, size_t coded_size, uint8_t *plain, size_t plain_size);
} TrickleCodec;

typedef const TrickleCodec *TrickleGetCodec(void);
__attribute__((visibility("default"))) TrickleGetCodec trickle_codec;

#ifdef __cplusplus
}
#endif

#endif
