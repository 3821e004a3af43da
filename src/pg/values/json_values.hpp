// Values as JSON. They look as to_jsonb() shows them, except where that would lose something, depend on a setting or
// call a user's cast.
#pragma once

#include "pg/session/roles.hpp"
#include "pg/values/jsonb.hpp"

namespace trickle::pg {

/// Until the enclosing run_as() ends, types are printed the same whatever the session has set.
void pin_output_settings();

template <class Work>
void run_with_output_settings(Oid role, Work work) {
    run_as(role, [&] {
        pin_output_settings();
        work();
    });
}

/// Whether nothing in the catalog decides how a value of the type is printed, and the type cannot be dropped.
bool looks_the_same_for_ever(Oid type);

/// How the values of one type become JSON.
class JsonType {
  public:
    /// Null if the type has been dropped.
    static JsonType *of(Oid type);

    /// All that convert() takes from the catalog, as bytes. Empty for a type that needs the catalog itself, as regclass
    /// and a range of labels do.
    std::string_view description() const;
    /// Whether the bytes are such a description. The payload of a jsonb never is.
    static bool is_description(std::string_view bytes);
    /// Converts values as the type did when it was described, even if it has been altered or dropped since.
    static JsonType *described(std::string_view description);

    struct Label {
        Oid member;
        std::string_view text;
    };
    /// Adds each enum member in the value, with the string that stands at its place in `json`.
    void find_labels(Datum value, const JsonbValue &json, Vector<Label> &labels);

    /// Its stored values can be read only while the definitions of some composite types stay as they are.
    bool has_composite() const { return has_composite_; }
    /// Whether it is or holds json or jsonb, which can be invalid as jsonb or too deep.
    bool may_hold_json() const;
    /// Whether a sound value of modest size can make convert() raise.
    bool can_fail() const { return can_fail_; }
    /// Whether convert() needs nothing of pin_output_settings(), and cannot fail.
    bool is_enum() const { return is_enum_; }
    bool is_json_text() const { return kind_ == Kind::Json; }

    /// The result may point into the value.
    JsonbValue convert(Datum value);
    /// The same for a value as a batch has it.
    JsonbValue convert_image(std::string_view image);
    Datum from_image(std::string_view image) const { return pg::from_image(image, length_, is_by_value_); }

    /// The JSON text of what convert() gives.
    void append_json(StringInfo out, Datum value);
    /// What the type's output function gives.
    void append_text(StringInfo out, Datum value);

  private:
    enum class Kind { Boolean, Integer, Number, String, Time, Json, Jsonb, Array, Composite, Dropped, Other };
    struct Entry;
    struct Member {
        JsonType *field;
        NullableValue value;
    };

    static Kind kind_of(Oid type);
    bool describe(Vector<Entry> &entries) const;
    static JsonType *take_described(const Entry *&next);
    const char *text_of(Datum value);
    Vector<JsonType *> fields() const;
    Vector<Member> members_of(Datum value) const;
    std::span<NullableValue> elements_of(ArrayType *array) const;
    int64 integer(Datum value) const;
    JsonbValue printed(Datum value);
    JsonbValue convert_number(Datum value);
    JsonbValue convert_array(Datum value);
    JsonbValue convert_composite(Datum value);

    Oid type_;
    Kind kind_;
    int16 length_;
    bool is_by_value_;
    char alignment_;
    bool has_composite_;
    bool can_fail_;
    bool is_enum_;
    FmgrInfo output_;
    JsonType *element_;
    /// As a field of a composite type.
    const char *name_;
    /// Null unless it comes from a description, and so ignores the catalog.
    const Entry *entry_;
    Vector<JsonType *> described_fields_;
};

} // namespace trickle::pg
