#include "pgq/analyze.hpp"

#include "pg/catalog/catalog.hpp"
#include "pg/fence.hpp"
#include "pgq/graphs.hpp"

extern "C" {
#include "common/keywords.h"
#include "mb/pg_wchar.h"
#include "parser/analyze.h"
#include "parser/parser.h"
#include "utils/catcache.h"
}

namespace trickle::pgq {

namespace {

bool needs_quotes(const char *word) noexcept {
    int keyword = ScanKeywordLookup(word, &ScanKeywords);
    return keyword >= 0 && ScanKeywordCategories[keyword] != UNRESERVED_KEYWORD;
}

/// Or a window function, whatever its arguments.
bool is_aggregate(const char *name) {
    CatCList *list = SearchSysCacheList1(PROCNAMEARGSNSP, CStringGetDatum(name));
    std::span<CatCTup *> functions(list->members, list->n_members);
    bool are_all = !functions.empty() && std::ranges::all_of(functions, [](CatCTup *function) {
        char kind = pg::form_of<FormData_pg_proc>(&function->tuple).prokind;
        return kind == PROKIND_AGGREGATE || kind == PROKIND_WINDOW;
    });
    ReleaseSysCacheList(list);
    return are_all;
}

core::SplicedSql expand(const char *text, ErrorPlace &place, std::span<core::GraphTable> &calls) {
    core::Memory &memory = pg::arena();
    core::Dialect own = dialect();
    calls = pg::call_core([&] { return core::find_graph_tables(text, own, memory); });
    if (calls.empty())
        return {text, {}};
    for (core::GraphTable &call : calls) {
        place.blame(call.graph_name);
        call.graph = pg::make<core::Graph>(read_graph(readable_graph(relation_name(call.graph_name.text))));
    }
    place.blame_nothing();
    core::SplicedSql sql = pg::call_core([&] { return core::expand_graph_tables(text, calls, own, memory); });
    for (const core::GraphTable &call : calls)
        for (const core::Text &function : call.functions)
            if (is_aggregate(c_string(function.text))) {
                place.blame(function);
                ereport(ERROR, errcode(ERRCODE_GROUPING_ERROR),
                        errmsg("an aggregate or a window function cannot span the matches inside GRAPH_TABLE"),
                        errhint("Call it in the query around. Along one path, aggregate a quantified variable, as in "
                                "count(e)."));
            }
    return sql;
}

} // namespace

core::Dialect dialect() {
    return {needs_quotes, !standard_conforming_strings};
}

void ErrorPlace::begin(const char *source) {
    source_ = source;
    callback_ = {error_context_stack, place_error, this};
    error_context_stack = &callback_;
}

void ErrorPlace::place_error(void *self) {
    const auto &place = *static_cast<ErrorPlace *>(self);
    int position = geterrposition();
    if (position > 0 && place.sql_) {
        std::string_view sql = place.sql_->text;
        int offset = pg_mbcharcliplen(sql.data(), static_cast<int>(sql.size()), position - 1);
        position = static_cast<int>(place.sql_->source_of(offset)) + 1;
    }
    if (position = position > 0 ? position : place.blamed_; position > 0) {
        errposition(0);
        internalerrposition(pg_mbstrlen_with_len(place.source_, position - 1) + 1);
        internalerrquery(place.source_);
    }
}

Analyzed analyze(const char *text, ParameterTypes *parameters) {
    ErrorPlace place;
    place.begin(text);
    Analyzed analyzed = {};
    place.within(expand(text, place, analyzed.graph_tables), [&](const char *sql) {
        List *statements = pg_parse_query(sql);
        RawStmt *statement = list_length(statements) == 1 ? linitial_node(RawStmt, statements) : nullptr;
        if (statement == nullptr || !IsA(statement->stmt, SelectStmt))
            return;
        Query *query = parameters
                           ? parse_analyze_varparams(statement, sql, &parameters->types, &parameters->count, nullptr)
                           : parse_analyze_fixedparams(statement, sql, nullptr, 0, nullptr);
        analyzed.query = query->commandType == CMD_SELECT ? query : nullptr;
    });
    place.end();
    return analyzed;
}

/// Only expanded, since it may be a part of a query, or one whose parameters have no types yet.
TRICKLE_SQL_FUNCTION(trickle_graph_sql) {
    const char *query = TextDatumGetCString(PG_GETARG_DATUM(0));
    ErrorPlace place;
    place.begin(query);
    std::span<core::GraphTable> calls;
    std::string_view sql = expand(query, place, calls).text;
    place.end();
    return pg::varlena_datum(sql);
}

} // namespace trickle::pgq
