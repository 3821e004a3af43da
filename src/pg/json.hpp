// Building JSON documents, and their digests.
#pragma once

#include "pg/values.hpp"

namespace trickle::pg {

/// The text of a JSON value.
struct Json {
    const char *source;

    /// Null for a null pointer.
    static Json string(const char *value);
    static Json number(int64 value) { return {psprintf(INT64_FORMAT, value)}; }
    static Json boolean(bool value) { return {value ? "true" : "false"}; }
    static Json hex(Datum bytes);
    static Json array(const Vector<Json> &items);
    static Json array(std::span<const Oid> oids);

    struct Member {
        const char *name;
        const Json &value;
    };
    static Json object(std::initializer_list<Member> members);

    Datum jsonb() const;
    /// SHA-256 of what `jsonb::text` gives for it, in UTF-8: keys in order of length and then of bytes, a space after
    /// each colon and comma.
    Datum digest() const;
};

Datum sha256(std::string_view bytes);

} // namespace trickle::pg
