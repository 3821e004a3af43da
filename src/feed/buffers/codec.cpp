#include "feed/buffers/codec.hpp"

#include "core/changes/batch.hpp"
#include "core/hash.hpp"
#include "pg/fence.hpp"
#include "pg/trees/nodes.hpp"

extern "C" {
#include "utils/varlena.h"
}

namespace trickle::feed {

char *batch_codecs = nullptr;

namespace {

constexpr uint32 largest_overhead = 65'536;

/// Empty if the list is not well formed.
std::span<const char *> names_in(const char *list) {
    List *names = NIL;
    return pg::each<const char>(SplitDirectoriesString(pstrdup(list), ',', &names) ? names : NIL);
}

bool is_none(const char *name) {
    return strcmp(name, "none") == 0;
}

const uint8 *bytes_of(std::string_view text) {
    return reinterpret_cast<const uint8 *>(text.data());
}

/// Not TK002, which would have the consumers give up changes that the right key can still read.
void require_success(const char *library, const char *verb, const char *failure) {
    if (failure)
        ereport(ERROR, errcode(pg::codec_failed),
                errmsg("codec \"%s\" could not %s a batch: %s", library, verb, failure),
                errhint("Check the codec's own settings, and trickle.batch_codecs."));
}

} // namespace

const TrickleCodec &load_codec(const char *library) {
    // Loading looks for the file each time.
    static struct {
        uint64 name;
        const TrickleCodec *codec;
    } latest;
    if (latest.codec && latest.name == core::hash_bytes(library))
        return *latest.codec;
    const TrickleCodec *codec =
        reinterpret_cast<TrickleGetCodec *>(load_external_function(library, "trickle_codec", true, nullptr))();
    if (!codec || codec->version > TRICKLE_CODEC_VERSION || codec->max_overhead > largest_overhead || !codec->encode ||
        !codec->decode)
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("codec \"%s\" is incomplete, or made for a later trickle", library),
                errhint("Build it against this version's trickle_codec.h."));
    latest = {core::hash_bytes(library), codec};
    return *codec;
}

/// A name that is wrong would fail every writer's commit, so a command that gives one fails instead.
bool check_batch_codecs(char **value, void **, GucSource source) {
    std::span<const char *> names = names_in(*value);
    for (const char *name : names)
        if (!is_none(name) && IsTransactionState() && (source == PGC_S_FILE || source >= PGC_S_TEST))
            load_codec(name);
    return !names.empty() || **value == '\0';
}

const bytea *encode_batch(const bytea *sealed) {
    const char *library = *batch_codecs == '\0' ? "none" : names_in(batch_codecs)[0];
    if (is_none(library))
        return sealed;
    const TrickleCodec &codec = load_codec(library);
    std::string_view plain(VARDATA(sealed), VARSIZE(sealed) - VARHDRSZ);
    Size start = VARHDRSZ + sizeof(core::CodedHeader), size = 0;
    char *stored = static_cast<char *>(palloc(start + plain.size() + codec.max_overhead));
    require_success(library, "encode",
                    codec.encode(bytes_of(plain), plain.size(), reinterpret_cast<uint8 *>(stored + start), &size));
    require_success(library, "encode",
                    size > plain.size() + codec.max_overhead ? "it has added more than max_overhead" : nullptr);
    SET_VARSIZE(stored, start + size);
    core::seal_coded({VARDATA(stored), VARSIZE(stored) - VARHDRSZ}, core::hash_bytes(library), plain.size());
    return reinterpret_cast<const bytea *>(stored);
}

std::string_view decode_batch(std::string_view stored) {
    std::optional<core::CodedHeader> header = pg::call_core([&] { return core::read_coded_header(stored); });
    if (!header)
        return stored;
    for (const char *library : names_in(batch_codecs))
        if (core::hash_bytes(library) == header->codec) {
            std::string_view coded = stored.substr(sizeof *header);
            auto *plain = static_cast<uint8 *>(palloc(header->plain_size));
            require_success(library, "decode",
                            load_codec(library).decode(bytes_of(coded), coded.size(), plain, header->plain_size));
            return {reinterpret_cast<const char *>(plain), header->plain_size};
        }
    ereport(ERROR, errcode(pg::codec_failed),
            errmsg("a batch was stored by a codec that is not in trickle.batch_codecs"),
            errhint("Add it after the first, under the name that it had."));
    pg_unreachable();
}

} // namespace trickle::feed
