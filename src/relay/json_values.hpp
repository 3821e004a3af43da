// Values as JSON. They look as to_jsonb() shows them, except where that would lose something, depend on a setting or
// call a user's cast.
#pragma once

#include "pg/roles.hpp"
#include "relay/jsonb.hpp"

namespace trickle::relay {

/// Until the enclosing run_as() ends, types are printed the same whatever the session has set.
void pin_output_settings();

template <class Work>
void run_with_output_settings(Oid role, Work work) {
    pg::run_as(role, [&] {
        pin_output_settings();
        work();
    });
}

/// How the values of one type become JSON.
class JsonType {
  public:
    /// Null if the type has been dropped.
    static JsonType *of(Oid type);

    /// Its stored values can be read only while the definitions of some composite types stay as they are.
    bool has_composite() const { return has_composite_; }
    /// Whether a sound value of modest size can make convert() raise.
    bool can_fail() const { return can_fail_; }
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
    enum class Kind { Boolean, Integer, Number, String, Time, Json, Jsonb, Array, Composite, Other };

    static Kind kind_of(Oid type);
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
    FmgrInfo output_;
    JsonType *element_;
};

} // namespace trickle::relay
