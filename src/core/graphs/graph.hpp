// A property graph, and the CREATE PROPERTY GRAPH statement that describes one.
#pragma once

#include "core/memory.hpp"
#include "core/graphs/sql_tokens.hpp"

namespace trickle::core {

inline constexpr std::size_t max_graph_elements = 1000;

/// A name without its quotes, or a piece of SQL; and where it was in the statement.
struct Text {
    std::string_view text;
    std::size_t offset = 0;

    bool operator==(const Text &other) const { return text == other.text; }
};

struct Property {
    Text name;
    /// SQL over the columns of the element's table.
    Text value;
    /// SQL. No statement has it.
    std::string_view type = {};
};

struct Label {
    Text name;
    std::span<Property> properties = {};
    /// In a statement: its properties are the table's columns, but for the exceptions.
    bool has_all_columns = false;
    std::span<Text> exceptions = {};
};

/// One end of an edge.
struct Endpoint {
    /// The alias of a vertex table.
    Text vertex;
    std::span<Text> columns = {};
    std::span<Text> references = {};
};

/// A vertex or edge table. What a statement leaves to defaults is empty.
struct Element {
    Text alias;
    /// SQL.
    Text table;
    bool is_edge = false;
    std::span<Text> key = {};
    Endpoint source = {};
    Endpoint destination = {};
    std::span<Label> labels = {};

    bool has_label(std::string_view name) const;
    /// Null if none of its labels has it.
    const Property *property(std::string_view name) const;
};

struct Graph {
    /// SQL.
    Text name;
    /// Vertex tables first.
    std::span<Element> elements;

    /// Null if there is none.
    const Element *element(std::string_view alias) const noexcept;
};

/// Its aliases are distinct, and its edges end at its vertex tables. The result points into the statement.
Graph parse_graph(std::string_view statement, const Dialect &dialect, Memory &memory);

/// For a graph with no defaults left.
std::string_view print_graph(const Graph &graph, const Dialect &dialect, Memory &memory);

/// Throws unless the tables of each label agree on its properties, and each property has one type, and in each table
/// one value.
void check_labels(const Graph &graph);

} // namespace trickle::core
