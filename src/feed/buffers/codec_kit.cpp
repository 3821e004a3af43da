// The conformance kit for codecs.
#include "feed/buffers/codec.hpp"
#include "pg/conformance.hpp"

extern "C" {
#include "common/pg_prng.h"
}

namespace trickle::feed {

namespace {

using Bytes = std::span<uint8>;

constexpr Size guard_size = 64;
constexpr uint8 guard_byte = 0xa5;

/// With bytes after it that nothing may change.
Bytes make_room(Size size) {
    auto *room = pg::make_array<uint8>(size + guard_size);
    std::fill_n(room + size, guard_size, guard_byte);
    return {room, size};
}

void expect_no_overrun(Bytes room) {
    pg::expect(std::count(room.data() + room.size(), room.data() + room.size() + guard_size, guard_byte) == guard_size,
               "it wrote past the end of its buffer");
}

Bytes random_bytes(Size size) {
    pg_prng_state state;
    pg_prng_seed(&state, size);
    Bytes bytes = make_room(size);
    std::ranges::generate(bytes, [&] { return pg_prng_uint32(&state); });
    return bytes;
}

Bytes encode(const TrickleCodec &codec, Bytes plain) {
    Bytes room = make_room(plain.size() + codec.max_overhead);
    Size size = 0;
    const char *failure = codec.encode(plain.data(), plain.size(), room.data(), &size);
    expect_no_overrun(room);
    pg::expect(!failure, failure);
    pg::expect(size <= room.size(), "it added more than max_overhead");
    return room.first(size);
}

/// Returns the codec's message.
const char *decode(const TrickleCodec &codec, Bytes coded, Bytes plain) {
    const char *failure = codec.decode(coded.data(), coded.size(), plain.data(), plain.size());
    expect_no_overrun(plain);
    return failure;
}

void expect_decoded(const TrickleCodec &codec, Bytes coded, Bytes original) {
    Bytes plain = make_room(original.size());
    const char *failure = decode(codec, coded, plain);
    pg::expect(!failure, failure);
    pg::expect(std::ranges::equal(plain, original), "it gave back other bytes");
}

} // namespace

TRICKLE_SQL_FUNCTION(trickle_check_codec) {
    if (!superuser())
        ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE), errmsg("only a superuser may check a codec"),
                errhint("The check loads a library."));
    const TrickleCodec &codec = load_codec(TextDatumGetCString(PG_GETARG_DATUM(0)));
    constexpr Size sample_size = 200;
    InitMaterializedSRF(fcinfo, 0);
    pg::report_test(fcinfo, "it gives back batches of any size", [&] {
        for (Size size : {1, 15, 16, 17, 7900, 65'537, 4'000'000})
            expect_decoded(codec, encode(codec, random_bytes(size)), random_bytes(size));
    });
    pg::report_test(fcinfo, "it decodes in any order, and more than once", [&] {
        Bytes first = encode(codec, random_bytes(sample_size)), second = encode(codec, random_bytes(2 * sample_size));
        for (int i = 0; i < 2; i++) {
            expect_decoded(codec, second, random_bytes(2 * sample_size));
            expect_decoded(codec, first, random_bytes(sample_size));
        }
    });
    pg::report_test(fcinfo, "it hides the bytes", [&] {
        Bytes plain = random_bytes(sample_size), coded = encode(codec, plain);
        pg::expect(!memmem(coded.data(), coded.size(), &plain[sample_size / 2], sizeof(uint64)),
                   "they are there to be read");
    });
    pg::report_test(fcinfo, "it refuses a batch with any byte changed", [&] {
        Bytes coded = encode(codec, random_bytes(sample_size));
        for (uint8 &byte : coded) {
            byte ^= 1;
            pg::expect(decode(codec, coded, make_room(sample_size)), "it took one");
            byte ^= 1;
        }
    });
    pg::report_test(fcinfo, "it refuses a batch of the wrong size", [&] {
        Bytes coded = encode(codec, random_bytes(sample_size));
        for (Size size = 0; size < coded.size(); size++)
            pg::expect(decode(codec, coded.first(size), make_room(sample_size)), "it took one that was cut short");
        pg::expect(decode(codec, coded, make_room(sample_size - 1)), "it took one that is longer than its room");
    });
    PG_RETURN_VOID();
}

} // namespace trickle::feed
