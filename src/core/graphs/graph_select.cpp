// Each item of a join is a subquery that shows the properties which are read of it. So the user's expressions stay as
// they are, but for the names of variables, and cannot reach a column that is no property.
#include "core/graphs/graph_select.hpp"

#include "core/graphs/graph_walks.hpp"

#include <algorithm>
#include <utility>

namespace trickle::core {

namespace {

/// The repetition that an expression speaks of. A negative one stands in where there is none, for the sake of types.
struct Scope {
    int quantifier = -1;
    int repetition = 0;
};

class SelectWriter {
  public:
    SelectWriter(const Join &join, const Pattern &pattern, const Graph &graph, const Tokens &tokens,
                 const Dialect &dialect)
        : join_(join), pattern_(pattern), graph_(graph), in_(tokens), dialect_(dialect), outputs_(join.items.size()),
          walk_values_(join.walks.size()) {
        for (std::size_t i = 0; i < join.items.size(); i++)
            aliases_.push_back("\"#" + std::to_string(i + 1) + '"');
        for (const auto &[binding, item] : join.bindings)
            if (const Variable &variable = pattern.variables[binding.first]; variable.quantifier < 0)
                aliases_[item] = dialect.quote(variable.name);
    }

    void write(Splicer &out) { write(out, select_list()); }
    void write_step(Splicer &out, std::span<const TokenRange> values) { write(out, step_list(values)); }

    std::set<std::size_t> calls;

  private:
    void write(Splicer &out, const Splicer &columns) {
        Splicer conditions = where();
        out << "SELECT " << columns;
        for (std::size_t i = 0; i < join_.items.size(); i++) {
            point_at(out, join_.items[i].token) << (i == 0 ? "\nFROM (SELECT" : ",\n     (SELECT");
            const char *separator = " ";
            for (const auto &[name, value] : outputs_[i])
                out << std::exchange(separator, ", ") << value << " AS " << name;
            out << " FROM " << join_.items[i].table->table.text << ") AS " << aliases_[i];
        }
        for (std::size_t i = 0; i < join_.walks.size(); i++) {
            write_walks(out << ",\n     (", *join_.walks[i].repetition, walk_values_[i], graph_, in_, dialect_, calls);
            out << ") AS " << walk_alias(i);
        }
        out << conditions;
    }

    static std::string walk_alias(std::size_t walk) { return "\"#walks" + std::to_string(walk + 1) + '"'; }

    /// A text that tells the item's row from all the graph's others.
    std::string identity(int item) {
        const Element *table = join_.items[item].table;
        std::string key;
        for (const Text &name : table->key)
            key += (key.empty() ? "" : ", ") + column(item, name);
        return "('" + std::to_string(table - graph_.elements.data()) + "' || CAST(ROW(" + key +
               ") AS text) COLLATE \"C\")";
    }

    Splicer step_list(std::span<const TokenRange> values) {
        Splicer out(in_.text());
        int variables = static_cast<int>(pattern_.variables.size());
        int from = join_.bindings.at({variables - 2, 0}), to = join_.bindings.at({variables - 1, 0});
        for (std::size_t i = 0; const Text &name : join_.items[from].table->key) {
            std::string number = std::to_string(i++);
            out << column(from, name) << " AS f" << number << ", " << column(to, name) << " AS t" << number << ", ";
        }
        Path::Mode mode = pattern_.paths[0].mode;
        bool goes_by_edges = mode == Path::Mode::Walk || mode == Path::Mode::Trail;
        std::string ids;
        for (int item = 0; item < std::ssize(join_.items); item++)
            if (join_.items[item].table->is_edge == goes_by_edges && item != from && item != to)
                ids += (ids.empty() ? "" : ", ") + identity(item);
        if (!goes_by_edges)
            ids += (ids.empty() ? "" : ", ") + identity(to);
        out << identity(from) << " AS origin, ARRAY[" << ids << "] AS ids";
        for (std::size_t i = 0; i < values.size(); i++) {
            write_expression(out << ", (", values[i], {}, false);
            out << ") AS v" << std::to_string(i);
        }
        return out;
    }

    Splicer &point_at(Splicer &out, std::size_t token) const { return out.copy(in_[token].begin, in_[token].begin); }

    /// The names are odd so that a bare one in the user's expression, which means something outside, finds none of
    /// them.
    std::string output(int item, const std::string &name, const std::string &value) {
        outputs_[item][dialect_.quote(name)] = value;
        return aliases_[item] + '.' + dialect_.quote(name);
    }

    std::string column(int item, const Text &name) {
        return output(item, '#' + std::string(name.text), dialect_.quote(name.text));
    }

    Splicer select_list() {
        Splicer out(in_.text());
        for (const auto &[value, name] : pattern_.columns) {
            if (!name.empty()) {
                write_expression(out << (out.empty() ? "" : ", "), value, {});
                out << " AS " << dialect_.quote(name);
                continue;
            }
            if (variable_at(value.first) < 0)
                in_.fail(value.first, "42P01", "the pattern has no such variable", "Declare it, as in (a).");
            for (std::string_view property : properties_of(pattern_.variables[variable_at(value.first)]))
                out << (out.empty() ? "" : ", ") << reference(value.first, std::string(property), {}) << " AS "
                    << dialect_.quote(property);
        }
        return out;
    }

    Splicer where() {
        Splicer out(in_.text());
        auto next = [&](std::size_t token) -> Splicer & {
            return point_at(out << (out.empty() ? "\nWHERE " : "\n  AND "), token);
        };
        if (join_.items.empty())
            next(pattern_.paths[0].factors[0].token) << "false";
        for (const auto &[source, edge, destination] : join_.hops) {
            const Element &table = *join_.items[edge].table;
            for (auto [end, vertex] : {std::pair(&table.source, source), std::pair(&table.destination, destination)})
                for (std::size_t i = 0; i < end->columns.size(); i++)
                    next(join_.items[edge].token)
                        << column(edge, end->columns[i]) << " = " << column(vertex, end->references[i]);
        }
        for (std::size_t i = 0; i < join_.walks.size(); i++)
            for (auto [end, vertex] :
                 {std::pair(".f", join_.walks[i].source), std::pair(".t", join_.walks[i].destination)})
                for (std::size_t key = 0; const Text &name : join_.items[vertex].table->key)
                    next(join_.items[vertex].token)
                        << walk_alias(i) << end << std::to_string(key++) << " = " << column(vertex, name);
        for (auto [a, b] : join_.distinct) {
            const char *separator = "(";
            next(join_.items[b].token);
            for (const Text &name : join_.items[a].table->key)
                out << std::exchange(separator, " OR ") << column(a, name) << " IS DISTINCT FROM " << column(b, name);
            out << ")";
        }
        std::vector<Join::Condition> conditions = join_.conditions;
        if (!pattern_.condition.empty())
            conditions.push_back({pattern_.condition, -1, 0});
        for (const auto &[range, quantifier, repetition] : conditions) {
            write_expression(next(range.first) << "(", range, {quantifier, repetition});
            out << ")";
        }
        return out;
    }

    /// Negative unless the token names a variable. A field, a type or a function may have the same name.
    int variable_at(std::size_t token) const {
        bool is_cast = in_.is(token - 1, ":") && in_.is(token - 2, ":");
        if (!in_.is_name(token) || in_.is(token - 1, ".") || is_cast || in_.is(token + 1, "("))
            return -1;
        return pattern_.variable(in_.name(token));
    }

    std::vector<std::string_view> properties_of(const Variable &variable) const {
        std::vector<std::string_view> names;
        std::set<std::string_view> seen;
        for (std::size_t i = 0; i < graph_.elements.size(); i++)
            for (const Label &label : variable.tables[i] ? graph_.elements[i].labels : std::span<Label>())
                for (const Property &property : label.properties)
                    if (seen.insert(property.name.text).second)
                        names.push_back(property.name.text);
        return names;
    }

    /// SQL for a property of the variable at this token.
    std::string reference(std::size_t token, const std::string &name, Scope scope) {
        int number = variable_at(token);
        const Variable &variable = pattern_.variables[number];
        if (variable.is_hidden)
            in_.fail(token, "0A000", "variable \"" + variable.name + "\" cannot be read along a path of any length",
                     "There, read only the variables under the quantifier.");
        bool is_repeated = variable.quantifier >= 0 && !pattern_.quantifiers[variable.quantifier].is_option;
        if (is_repeated && variable.quantifier != scope.quantifier)
            in_.fail(token, "42803", "variable \"" + variable.name + "\" stands for several elements here",
                     "Outside its quantifier, use it in count, sum, avg, min, max or array_agg.");
        auto bound = join_.bindings.find(
            {number, variable.quantifier >= 0 && variable.quantifier == scope.quantifier ? scope.repetition : 0});
        if (bound != join_.bindings.end())
            if (const Property *property = join_.items[bound->second].table->property(name))
                return output(bound->second, '@' + name, std::string(property->value.text));
        for (std::size_t i = 0; i < graph_.elements.size(); i++)
            if (const Property *property = variable.tables[i] ? graph_.elements[i].property(name) : nullptr)
                return "CAST(NULL AS " + std::string(property->type) + ')';
        in_.fail(token + 2, "42703", "variable \"" + variable.name + "\" has no property \"" + name + '"',
                 "The view trickle.property_graphs shows the properties of each label.");
    }

    /// The quantifier that the call at this token aggregates over. Negative if it is no such call.
    int aggregated_at(std::size_t token, Scope scope) const {
        auto is_aggregate = [&](std::size_t at) {
            return in_.is(at + 1, "(") && in_.is_any_of(at, {"count", "sum", "avg", "min", "max", "array_agg"});
        };
        if (!is_aggregate(token) || in_.is(token - 1, "."))
            return -1;
        // An inner call is left to itself, which also keeps this linear.
        for (std::size_t i = token + 2, depth = 1; depth > 0 && !is_aggregate(i); i++) {
            depth += in_.is(i, "(") - in_.is(i, ")");
            if (int number = variable_at(i); number >= 0)
                if (int own = pattern_.variables[number].quantifier; own >= 0 && own != scope.quantifier)
                    return own;
        }
        return -1;
    }

    void write_aggregate(Splicer &out, TokenRange call, int quantifier) {
        std::string function = in_.name(call.first);
        bool is_distinct = in_.is(call.first + 2, "distinct");
        TokenRange argument{call.first + 2 + is_distinct, call.last - 1};
        for (std::size_t token = argument.first; token < argument.last; token++)
            if (in_.is(token, "order") && in_.is(token + 1, "by"))
                in_.fail(token, "0A000", "an aggregate along a path cannot have ORDER BY",
                         "Leave it out. It goes in the order of the path.");
        int count = join_.repetitions.empty() ? 0 : join_.repetitions[quantifier];
        bool is_length = function == "count" && argument.last - argument.first == 1 && !is_distinct;
        for (std::size_t i = 0; i < join_.walks.size(); i++)
            if (join_.walks[i].repetition->quantifier == quantifier) {
                std::string array = walk_alias(i) + ".v" + std::to_string(walk_values_[i].size());
                if (!is_length)
                    walk_values_[i].push_back(argument);
                if (is_length || (function == "array_agg" && !is_distinct))
                    out << (is_length ? walk_alias(i) + ".length" : array);
                else
                    out << "(SELECT " << function << (is_distinct ? "(DISTINCT v)" : "(v)") << " FROM unnest(" << array
                        << ") AS \"#values\" (v))";
                return;
            }
        if (is_length) {
            out << "CAST(" << std::to_string(count) << " AS bigint)";
            return;
        }
        auto values = [&] {
            for (int i = count == 0 ? -1 : 0; i < count; i++) {
                write_expression(out << (i > 0 ? ", " : "") << "(", argument, {quantifier, i}, false);
                out << ")";
            }
        };
        // With no subquery where there is another way, since that is cheaper to plan and to maintain.
        if (count > 0 && !is_distinct && (function == "array_agg" || function == "min" || function == "max")) {
            out << (function == "array_agg" ? "(ARRAY[" : function == "min" ? "LEAST(" : "GREATEST(");
            values();
            out << (function == "array_agg" ? "])" : ")");
            return;
        }
        out << "(SELECT " << function << (is_distinct ? "(DISTINCT v)" : "(v)") << " FROM (VALUES ";
        values();
        out << ") AS \"#values\" (v)" << (count == 0 ? " WHERE false)" : ")");
    }

    void write_expression(Splicer &out, TokenRange range, Scope scope, bool may_aggregate = true) {
        std::size_t copied = in_[range.first].begin, subquery_end = 0;
        for (std::size_t token = range.first; token < range.last; token++) {
            if (in_.is(token, "graph_table") && in_.is(token + 1, "("))
                in_.fail(token, "0A000", "GRAPH_TABLE is not supported within another",
                         "Move it out, to a WITH clause or a join.");
            if (token >= subquery_end && in_.is(token, "(") && in_.is_any_of(token + 1, {"select", "with"}))
                subquery_end = in_.closer_of(token);
            int quantifier = may_aggregate && token >= subquery_end ? aggregated_at(token, scope) : -1;
            if (quantifier < 0 && token >= subquery_end && in_.is_name(token) && in_.is(token + 1, "("))
                calls.insert(token);
            if (quantifier < 0 && variable_at(token) < 0)
                continue;
            out.copy(copied, in_[token].begin);
            if (quantifier >= 0) {
                TokenRange call{token, in_.closer_of(token + 1) + 1};
                write_aggregate(out, call, quantifier);
                token = call.last - 1;
            } else if (token + 2 < range.last && in_.is(token + 1, ".") && in_.is_name(token + 2)) {
                out << reference(token, in_.name(token + 2), scope);
                token += 2;
            } else {
                // This also keeps a subquery from hiding a variable behind an alias.
                in_.fail(token, "42601", "variable \"" + in_.name(token) + "\" is not followed by a property",
                         "Name one, as in a.id. If something else is meant, qualify it, or rename the variable.");
            }
            copied = in_[token].end;
        }
        out.copy(copied, in_[range.last - 1].end);
    }

    const Join &join_;
    const Pattern &pattern_;
    const Graph &graph_;
    const Tokens &in_;
    const Dialect &dialect_;
    /// These two are by item, and hold SQL.
    std::vector<std::string> aliases_;
    std::vector<std::map<std::string, std::string>> outputs_;
    /// By walk: what is aggregated along it.
    std::vector<std::vector<TokenRange>> walk_values_;
};

} // namespace

std::set<std::size_t> write_select(Splicer &out, const Join &join, const Pattern &pattern, const Graph &graph,
                                   const Tokens &tokens, const Dialect &dialect) {
    SelectWriter writer(join, pattern, graph, tokens, dialect);
    writer.write(out);
    return writer.calls;
}

std::set<std::size_t> write_step(Splicer &out, const Join &join, const Pattern &pattern,
                                 std::span<const TokenRange> values, const Graph &graph, const Tokens &tokens,
                                 const Dialect &dialect) {
    SelectWriter writer(join, pattern, graph, tokens, dialect);
    writer.write_step(out, values);
    return writer.calls;
}

} // namespace trickle::core
