#include "core/graphs/graph.hpp"

#include <algorithm>
#include <map>
#include <set>

namespace trickle::core {

namespace {

[[noreturn]] void refuse_at(const Text &where, const char *sqlstate, const std::string &message, const char *hint) {
    throw Error(sqlstate, message, hint, where.offset + 1);
}

std::string in_quotes(const Text &name) {
    return '"' + std::string(name.text) + '"';
}

class StatementParser {
  public:
    StatementParser(std::string_view statement, const Dialect &dialect, Memory &memory)
        : in_(statement, dialect), memory_(memory) {}

    Graph graph() {
        in_.expect("create");
        if (in_.sees("temp") || in_.sees("temporary"))
            in_.fail(in_.place, "0A000", "a property graph cannot be temporary", "Leave that word out.");
        in_.expect("property");
        in_.expect("graph");
        Text name = sql(in_.expect_qualified_name("the graph's name"));
        if (in_.accept("vertex") || in_.accept("node"))
            tables(false);
        if (in_.accept("edge") || in_.accept("relationship"))
            tables(true);
        in_.accept(";");
        if (!in_.at_end())
            in_.fail_expecting("VERTEX TABLES, EDGE TABLES or the end");
        return {name, keep(elements_, memory_)};
    }

  private:
    Text sql(TokenRange range) const { return {in_.text_of(range), in_[range.first].begin}; }
    Text name_at(std::size_t index) const { return {keep_text(in_.name(index), memory_), in_[index].begin}; }
    Text name(const char *what) { return in_.expect_name(what), name_at(in_.place - 1); }

    template <class Item>
    auto list(Item item) {
        std::vector<decltype(item())> items;
        in_.expect("(");
        do
            items.push_back(item());
        while (in_.accept(","));
        in_.expect(")");
        return keep(items, memory_);
    }

    std::span<Text> columns() {
        return list([&] { return name("a column's name"); });
    }

    void tables(bool are_edges) {
        in_.expect("tables");
        list([&] { return elements_.emplace_back(element(are_edges)); });
    }

    const Element *find(const Text &alias) { return Graph{{}, elements_}.element(alias.text); }

    Element element(bool is_edge) {
        if (elements_.size() == max_graph_elements)
            in_.fail(in_.place, "54000", "a property graph cannot have more than 1000 tables", "Make several graphs.");
        Element made{.table = sql(in_.expect_qualified_name("a table's name")), .is_edge = is_edge};
        made.alias = in_.accept("as") ? name("an alias") : name_at(in_.place - 1);
        if (find(made.alias))
            refuse_at(made.alias, "42712", "alias " + in_quotes(made.alias) + " is used for more than one table",
                      "Give one of them another, with AS.");
        if (in_.accept("key"))
            made.key = columns();
        if (is_edge) {
            made.source = endpoint("source");
            made.destination = endpoint("destination");
        }
        made.labels = labels(made.alias);
        return made;
    }

    Endpoint endpoint(std::string_view keyword) {
        in_.expect(keyword);
        Endpoint made;
        if (in_.sees("key") && in_.is(in_.place + 1, "(")) {
            in_.place++;
            made.columns = columns();
            in_.expect("references");
        }
        made.vertex = name("the alias of a vertex table");
        if (const Element *vertex = find(made.vertex); !vertex || vertex->is_edge)
            refuse_at(made.vertex, "42704", "the graph has no vertex table " + in_quotes(made.vertex),
                      "Name one from VERTEX TABLES, by its alias.");
        if (!made.columns.empty() && in_.sees("("))
            made.references = columns();
        return made;
    }

    std::span<Label> labels(const Text &alias) {
        std::vector<Label> all;
        std::set<std::string_view> names;
        while (in_.sees("label") || in_.sees("default")) {
            bool is_default = in_.accept("default");
            in_.expect("label");
            Text own = is_default ? Text{alias.text, in_[in_.place - 2].begin} : name("a label");
            if (!names.insert(own.text).second)
                refuse_at(own, "42710", "label " + in_quotes(own) + " is given twice", "Give it once for each table.");
            all.push_back(label(own));
        }
        if (all.empty())
            all.push_back(label(alias));
        return keep(all, memory_);
    }

    Label label(const Text &own) {
        Label made{own};
        if (in_.accept("no")) {
            in_.expect("properties");
        } else if (!in_.accept("properties")) {
            made.has_all_columns = true;
        } else if (in_.sees("(")) {
            made.properties = list([&] { return property(); });
        } else {
            in_.accept("are");
            in_.expect("all");
            in_.expect("columns");
            made.has_all_columns = true;
            if (in_.accept("except"))
                made.exceptions = columns();
        }
        return made;
    }

    Property property() {
        TokenRange range = in_.expect_expression();
        bool is_named = range.last - range.first > 2 && in_.is(range.last - 2, "as");
        if (!is_named && (range.last - range.first > 1 || !in_.is_name(range.first)))
            in_.fail(range.first, "42601", "a property that is not a column needs a name", "Add AS and a name.");
        in_.place--;
        return {name("a property's name"), sql({range.first, range.last - (is_named ? 2 : 0)})};
    }

    Tokens in_;
    Memory &memory_;
    std::vector<Element> elements_;
};

std::string print_element(const Element &element, const Dialect &dialect) {
    auto listed = [](const auto &items, auto print) {
        std::string list;
        for (const auto &item : items)
            list += (list.empty() ? "" : ", ") + print(item);
        return " (" + list + ")";
    };
    auto name = [&](const Text &text) { return dialect.quote(text.text); };
    auto end = [&](const Endpoint &endpoint) {
        return " KEY" + listed(endpoint.columns, name) + " REFERENCES " + name(endpoint.vertex) +
               listed(endpoint.references, name);
    };
    auto property = [&](const Property &each) {
        return std::string(each.value.text) + (each.value.text == name(each.name) ? "" : " AS " + name(each.name));
    };
    std::string out =
        std::string(element.table.text) + " AS " + name(element.alias) + " KEY" + listed(element.key, name);
    if (element.is_edge)
        out += " SOURCE" + end(element.source) + " DESTINATION" + end(element.destination);
    for (const Label &label : element.labels)
        out += " LABEL " + name(label.name) +
               (label.properties.empty() ? " NO PROPERTIES" : " PROPERTIES" + listed(label.properties, property));
    return out;
}

} // namespace

bool Element::has_label(std::string_view name) const {
    return std::ranges::count(labels, Text{name}, &Label::name) > 0;
}

const Property *Element::property(std::string_view name) const {
    for (const Label &label : labels)
        for (const Property &each : label.properties)
            if (each.name.text == name)
                return &each;
    return nullptr;
}

const Element *Graph::element(std::string_view alias) const noexcept {
    auto found = std::ranges::find(elements, Text{alias}, &Element::alias);
    return found == elements.end() ? nullptr : &*found;
}

Graph parse_graph(std::string_view statement, const Dialect &dialect, Memory &memory) {
    return StatementParser(statement, dialect, memory).graph();
}

std::string_view print_graph(const Graph &graph, const Dialect &dialect, Memory &memory) {
    std::string out = "CREATE PROPERTY GRAPH " + std::string(graph.name.text);
    for (bool are_edges : {false, true}) {
        std::string tables;
        for (const Element &element : graph.elements)
            if (element.is_edge == are_edges)
                tables += (tables.empty() ? "\n    " : ",\n    ") + print_element(element, dialect);
        if (!tables.empty())
            out += (are_edges ? "\nEDGE TABLES (" : "\nVERTEX TABLES (") + tables + "\n)";
    }
    return keep_text(out, memory);
}

void check_labels(const Graph &graph) {
    std::map<std::string_view, std::set<std::string_view>> properties_of_label;
    std::map<std::string_view, std::string_view> type_of_property;
    for (const Element &element : graph.elements) {
        std::map<std::string_view, std::string_view> values;
        for (const Label &label : element.labels) {
            std::set<std::string_view> names;
            for (const auto &[name, value, type] : label.properties) {
                if (!names.insert(name.text).second ||
                    values.emplace(name.text, value.text).first->second != value.text)
                    refuse_at(name, "42710",
                              "table " + in_quotes(element.alias) + " defines property " + in_quotes(name) + " twice",
                              "Give one of them another name.");
                if (std::string_view first = type_of_property.emplace(name.text, type).first->second; first != type)
                    refuse_at(name, "42804",
                              "property " + in_quotes(name) + " is " + std::string(type) + " in table " +
                                  in_quotes(element.alias) + ", but " + std::string(first) + " in another",
                              "A property has one type in the whole graph. Cast it, rename it or leave it out.");
            }
            if (properties_of_label.emplace(label.name.text, names).first->second != names)
                refuse_at(label.name, "42P17",
                          "label " + in_quotes(label.name) + " has other properties in table " +
                              in_quotes(element.alias) + " than in another",
                          "List the same properties wherever the label is given.");
        }
    }
}

} // namespace trickle::core
