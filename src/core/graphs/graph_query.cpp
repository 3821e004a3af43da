#include "core/graphs/graph_query.hpp"

#include "core/graphs/graph_select.hpp"

#include <algorithm>
#include <set>

namespace trickle::core {

namespace {

/// Stops after the parenthesis that opens the next call. False if there is none.
bool seek_call(Tokens &in) {
    for (; !in.at_end(); in.place++)
        if (in.sees("graph_table") && in.is(in.place + 1, "(") &&
            in.is_any_of(in.place - 1, {"from", "join", "lateral", ",", "("})) {
            in.place += 2;
            return true;
        }
    return false;
}

bool sees_alias(const Tokens &in) {
    return in.is_name(in.place) &&
           !in.is_any_of(in.place, {"where", "group", "having", "window",    "order",   "limit", "offset",
                                    "fetch", "for",   "union",  "intersect", "except",  "join",  "inner",
                                    "left",  "right", "full",   "cross",     "natural", "on",    "using"});
}

void add_tables(const Join &join, std::set<const Element *> &tables) {
    for (const Join::Item &item : join.items)
        tables.insert(item.table);
    for (const Join::Walk &walk : join.walks)
        for (const Join &step : walk.repetition->next.joins)
            add_tables(step, tables);
}

} // namespace

std::span<GraphTable> find_graph_tables(std::string_view query, const Dialect &dialect, Memory &memory) {
    // Other queries are left to the server, whatever their size and their faults.
    std::string_view word = "graph_table";
    if (std::search(query.begin(), query.end(), word.begin(), word.end(),
                    [](char a, char b) { return (a | 0x20) == (b | 0x20); }) == query.end())
        return {};
    std::vector<GraphTable> calls;
    for (Tokens in(query, dialect); seek_call(in);) {
        if (calls.size() == max_graph_tables)
            in.fail(in.place - 2, "54001", "a query cannot have more than 32 GRAPH_TABLE calls", "Put some in views.");
        std::size_t opener = in.place - 1;
        TokenRange name = in.expect_qualified_name("a graph's name");
        in.expect("match");
        calls.push_back({{in.text_of(name), in[name.first].begin}});
        in.place = in.closer_of(opener);
    }
    return keep(calls, memory);
}

SplicedSql expand_graph_tables(std::string_view query, std::span<GraphTable> calls, const Dialect &dialect,
                               Memory &memory) {
    Tokens in(query, dialect);
    Splicer out(query);
    std::size_t copied = 0;
    int unnamed = 0;
    for (GraphTable &call : calls) {
        seek_call(in);
        std::size_t keyword = in.place - 2;
        in.expect_qualified_name("a graph's name");
        Pattern pattern = parse_pattern(in, *call.graph);
        in.expect(")");
        std::vector<Join> joins = joins_of(pattern, *call.graph, in);

        // Like a function, it may refer to what precedes it in FROM.
        out.copy(copied, in[keyword].begin) << (in.is_any_of(keyword - 1, {",", "join"}) ? "LATERAL (\n" : "(\n");
        std::set<const Element *> tables;
        std::set<std::size_t> called;
        for (const Join &join : joins) {
            out << (&join == joins.data() ? "" : "\nUNION ALL\n");
            called.merge(write_select(out, join, pattern, *call.graph, in, dialect));
            add_tables(join, tables);
        }
        if (joins.empty())
            called = write_select(out, {}, pattern, *call.graph, in, dialect);
        out << "\n)";
        if (!sees_alias(in))
            out << " AS graph_table" << (++unnamed == 1 ? " " : '_' + std::to_string(unnamed) + ' ');
        call.tables = keep(tables, memory);
        std::vector<Text> functions;
        functions.reserve(called.size());
        for (std::size_t token : called)
            functions.push_back({keep_text(in.name(token), memory), in[token].begin});
        call.functions = keep(functions, memory);
        copied = in[in.place - 1].end;
    }
    return out.copy(copied, query.size()).finish(memory);
}

} // namespace trickle::core
