#include "pg/session/arguments.hpp"

namespace trickle::pg {

const char *Arguments::name(int number) const {
    HeapTuple function = SearchSysCache1(PROCOID, ObjectIdGetDatum(fcinfo->flinfo->fn_oid));
    Oid *types;
    char **names, *modes;
    get_func_arg_info(function, &types, &names, &modes);
    ReleaseSysCache(function);
    return names[number];
}

Datum Arguments::get(int number) const {
    if (!has(number))
        ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
                errmsg("argument \"%s\" must not be null", name(number)),
                errhint("Pass a value, or leave the argument out if it has a default."));
    return PG_GETARG_DATUM(number);
}

void Arguments::refuse(int number, const char *problem, const char *hint) const {
    ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("invalid %s: %s", name(number), problem),
            errhint("%s", hint));
    pg_unreachable();
}

int Arguments::keyword(int number, std::span<const char *const> keywords) const {
    const char *given = string(number);
    StringInfo known = makeStringInfo();
    for (std::size_t i = 0; i < keywords.size(); i++) {
        if (pg_strcasecmp(given, keywords[i]) == 0)
            return static_cast<int>(i);
        appendStringInfo(known, "%s%s", i == 0 ? "" : i + 1 < keywords.size() ? ", " : " or ", keywords[i]);
    }
    refuse(number, psprintf("\"%s\"", given), psprintf("Use %s.", known->data));
}

const char *Arguments::new_name(int number, std::size_t max_size) const {
    const char *name = string(number);
    if (*name == '\0' || strlen(name) > max_size)
        refuse(number, "it is empty or too long", psprintf("Use 1 to %zu bytes.", max_size));
    return name;
}

IfTaken Arguments::if_taken(int if_not_exists, int or_replace) const {
    if (flag(if_not_exists) && flag(or_replace))
        refuse(or_replace, "if_not_exists is set too", "Pass only one of the two.");
    return flag(or_replace) ? IfTaken::Replace : flag(if_not_exists) ? IfTaken::Skip : IfTaken::Refuse;
}

TimestampTz Arguments::deadline(int number) const {
    double seconds = DatumGetFloat8(DirectFunctionCall2(interval_part, CStringGetTextDatum("epoch"), get(number)));
    if (seconds < 0 || seconds > SECS_PER_YEAR)
        refuse(number, "it is negative or too long", "Give an interval of at most a year.");
    return GetCurrentTimestamp() + static_cast<int64>(seconds * USECS_PER_SEC);
}

void report_taken(const char *kind, const char *name, bool is_excused) {
    ereport(is_excused ? NOTICE : ERROR, errcode(ERRCODE_DUPLICATE_OBJECT),
            errmsg("%s \"%s\" already exists%s", kind, name, is_excused ? ", skipping" : ""),
            is_excused ? 0 : errhint("Choose another name, or pass if_not_exists or or_replace."));
}

void report_missing(const char *kind, const char *name, bool is_excused) {
    ereport(is_excused ? NOTICE : ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
            errmsg("%s \"%s\" does not exist%s", kind, name, is_excused ? ", skipping" : ""),
            is_excused ? 0 : errhint("The view trickle.%ss lists those that you may read.", kind));
}

} // namespace trickle::pg
