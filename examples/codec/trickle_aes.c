/*
 * A codec that encrypts with AES-256-GCM, under the 32 bytes in the file that trickle_aes.key_file names. A batch
 * becomes a random nonce, the ciphertext and the tag. With random nonces, one key is good for about four billion
 * batches.
 */
#include "postgres.h"

#include "fmgr.h"
#include "utils/guc.h"

#include <openssl/evp.h>
#include <openssl/rand.h>

#include "trickle_codec.h"

PG_MODULE_MAGIC;

enum { KEY_SIZE = 32, NONCE_SIZE = 12, TAG_SIZE = 16 };

static char *key_file;
static uint8_t key[KEY_SIZE];
static bool has_key;

static void forget_key(const char *value, void *extra) {
    has_key = false;
}

PGDLLEXPORT void _PG_init(void);
void _PG_init(void) {
    DefineCustomStringVariable("trickle_aes.key_file", "Sets the file that has the key.", NULL, &key_file, "",
                               PGC_SUSET, GUC_SUPERUSER_ONLY, NULL, forget_key, NULL);
}

static bool load_key(void) {
    FILE *file = has_key ? NULL : fopen(key_file, "rb");
    if (file) {
        has_key = fread(key, 1, KEY_SIZE, file) == KEY_SIZE;
        fclose(file);
    }
    return has_key;
}

/* Encrypting writes the tag, and decrypting checks it. */
static const char *cipher(bool encrypts, const uint8_t *nonce, const uint8_t *in, size_t size, uint8_t *out,
                          uint8_t *tag) {
    int written = 0;
    bool has_worked;
    EVP_CIPHER_CTX *state;
    if (!load_key())
        return "trickle_aes.key_file is not a file of 32 bytes";
    state = EVP_CIPHER_CTX_new();
    has_worked = state && EVP_CipherInit_ex(state, EVP_aes_256_gcm(), NULL, key, nonce, encrypts) &&
                 EVP_CipherUpdate(state, out, &written, in, (int)size) &&
                 (encrypts || EVP_CIPHER_CTX_ctrl(state, EVP_CTRL_GCM_SET_TAG, TAG_SIZE, tag)) &&
                 EVP_CipherFinal_ex(state, out + written, &written) &&
                 (!encrypts || EVP_CIPHER_CTX_ctrl(state, EVP_CTRL_GCM_GET_TAG, TAG_SIZE, tag));
    EVP_CIPHER_CTX_free(state);
    return has_worked ? NULL : "the key is another, or the batch has been changed";
}

static const char *encode(const uint8_t *plain, size_t plain_size, uint8_t *coded, size_t *coded_size) {
    *coded_size = NONCE_SIZE + plain_size + TAG_SIZE;
    if (RAND_bytes(coded, NONCE_SIZE) != 1)
        return "there are no random bytes";
    return cipher(true, coded, plain, plain_size, coded + NONCE_SIZE, coded + NONCE_SIZE + plain_size);
}

static const char *decode(const uint8_t *coded, size_t coded_size, uint8_t *plain, size_t plain_size) {
    if (coded_size != NONCE_SIZE + plain_size + TAG_SIZE)
        return "the batch has another size";
    return cipher(false, coded, coded + NONCE_SIZE, plain_size, plain, (uint8_t *)coded + NONCE_SIZE + plain_size);
}

const TrickleCodec *trickle_codec(void) {
    static const TrickleCodec codec = {TRICKLE_CODEC_VERSION, NONCE_SIZE + TAG_SIZE, encode, decode};
    return &codec;
}
