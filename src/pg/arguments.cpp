#include "pg/arguments.hpp"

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

} // namespace trickle::pg
