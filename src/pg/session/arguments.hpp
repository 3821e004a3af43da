#pragma once

#include "pg/values/values.hpp"
#include "pg/values/options.hpp"

namespace trickle::pg {

/// What a call that creates an object does if there is one of that name.
enum class IfTaken { Refuse, Skip, Replace };

/// The arguments of a SQL function, with errors that name them.
class Arguments {
  public:
    explicit Arguments(FunctionCallInfo fcinfo) : fcinfo(fcinfo) {}

    bool has(int number) const { return !PG_ARGISNULL(number); }
    /// These raise if the argument is null.
    Datum get(int number) const;
    const char *string(int number) const { return TextDatumGetCString(get(number)); }
    bool flag(int number) const { return DatumGetBool(get(number)); }
    /// Its index among the keywords, in any letter case.
    int keyword(int number, std::span<const char *const> keywords) const;

    /// For an object that is to have it.
    const char *new_name(int number, std::size_t max_size = NAMEDATALEN - 1) const;
    Options options(int number, std::span<const char *const> known) const { return {get(number), known}; }
    Options options_or_none(int number, std::span<const char *const> known) const {
        return has(number) ? options(number, known) : Options();
    }
    IfTaken if_taken(int if_not_exists, int or_replace) const;
    /// The time that is this interval from now, which must be from nothing to a year.
    TimestampTz deadline(int number) const;
    [[noreturn]] void refuse(int number, const char *problem, const char *hint) const;

  private:
    const char *name(int number) const;

    /// Named for the server's macros.
    FunctionCallInfo fcinfo;
};

// For `if_not_exists` and `if_exists`: a notice if `is_excused`, and an error if not.
void report_taken(const char *kind, const char *name, bool is_excused);
void report_missing(const char *kind, const char *name, bool is_excused);

} // namespace trickle::pg
