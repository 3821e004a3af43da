// The `options` argument: a JSON object. A key whose value is null counts as absent, which is how an option is reset.
#pragma once

#include "pg/values/json.hpp"
#include "pg/values/jsonb.hpp"
#include "pg/catalog/columns.hpp"

namespace trickle::pg {

class Options {
  public:
    Options();
    explicit Options(Datum object);
    /// Raises if it has a key that is not among these.
    Options(Datum object, std::span<const char *const> known);

    Datum datum() const { return PointerGetDatum(object_); }
    Options merged_with(const Options &later) const;
    /// What merged_with() needs to make these into the wanted ones. It has no keys if they are that already.
    Options changes_to(const Options &wanted) const;
    Vector<const char *> keys() const;
    /// Even with null.
    bool names(const char *key) const;
    bool has(const char *key) const { return find(key) != nullptr; }
    bool has_object(const char *key) const;
    /// The key's value. It must have one.
    Json json(const char *key) const;
    Json json() const { return {json_text(datum())}; }
    Options without(const char *key) const;

    // These raise if the value is of another kind. For an absent one they give null, the first keyword,
    // `otherwise`, or something empty.
    const char *string(const char *key) const;
    int keyword(const char *key, std::span<const char *const> keywords) const;
    int integer(const char *key, int otherwise) const;
    int milliseconds(const char *key, int otherwise, int max_hours = 1) const;
    bool flag(const char *key) const;
    Options object(const char *key) const;
    Vector<const char *> strings(const char *key) const;
    Vector<Options> objects(const char *key) const;
    /// A string's content, or the JSON text of anything else.
    const char *text(const char *key) const;

    [[noreturn]] static void refuse(const char *key, const char *hint);

  private:
    JsonbValue *find(const char *key) const;
    Vector<JsonbValue *> elements(const char *key, const char *hint) const;

    Jsonb *object_;
};

template <>
struct Stored<Options> {
    static constexpr Oid type = JSONBOID;
    static Options from(Datum value) { return Options(value); }
    static NullableValue to(const Options &options) { return options.datum(); }
};

} // namespace trickle::pg
