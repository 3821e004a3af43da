// What follows the graph's name in GRAPH_TABLE (name MATCH … COLUMNS (…)).
#pragma once

#include "core/graphs/graph.hpp"

#include <bitset>

namespace trickle::core {

inline constexpr int max_repetitions = 16;
inline constexpr int max_pattern_depth = 32;

/// By their index in the graph.
using ElementSet = std::bitset<max_graph_elements>;

/// A vertex, an edge, or a sequence of factors in parentheses. A quantified edge is a sequence of one.
struct Factor {
    enum class Kind { Vertex, Edge, Sequence };
    enum class Direction { Right, Left, Any };

    Kind kind;
    /// Its first.
    std::size_t token;
    /// Negative for none, here and in `quantifier`.
    int variable = -1;
    ElementSet tables = {};
    Direction direction = Direction::Any;
    TokenRange condition = {};
    std::vector<Factor> parts = {};
    int quantifier = -1;
};

struct Path {
    /// What may not repeat: nothing, edges, vertices, or vertices but for the first as the last.
    enum class Mode { Walk, Trail, Acyclic, Simple };

    Mode mode;
    std::vector<Factor> factors;
    /// ANY SHORTEST, or ANY.
    bool is_shortest = false;
};

struct Quantifier {
    int least;
    /// Negative for no bound.
    int most;
    /// Written as ?, under which a variable is one element or none.
    bool is_option = false;
    /// Its path has nothing else but a vertex at each end.
    bool is_recursive = false;
};

struct Variable {
    std::string name;
    bool is_edge;
    /// The one that it is declared under, where it stands for one element in each repetition. Negative for none.
    int quantifier;
    /// Those whose properties it has.
    ElementSet tables;
    /// Within a recursive quantifier, those from outside it cannot be read.
    bool is_hidden = false;
};

struct PatternColumn {
    TokenRange value;
    /// Empty for `variable.*`.
    std::string name;
};

struct Pattern {
    std::vector<Path> paths;
    std::vector<Quantifier> quantifiers;
    std::vector<Variable> variables;
    TokenRange condition;
    std::vector<PatternColumn> columns;

    /// Negative if there is none.
    int variable(std::string_view name) const;
};

/// From MATCH through the parenthesis that ends the columns.
Pattern parse_pattern(Tokens &in, const Graph &graph);

} // namespace trickle::core
