// A pattern is the UNION ALL of joins: one for each choice of repetitions, of a table for each element, and of a
// direction for each edge that has none.
#pragma once

#include "core/graphs/graph_pattern.hpp"

#include <map>
#include <memory>

namespace trickle::core {

inline constexpr std::size_t max_joins = 256;
inline constexpr std::size_t max_join_size = 64;

struct Repetition;

struct Join {
    /// One row of one table.
    struct Item {
        const Element *table;
        std::size_t token;
    };
    /// These three, and all other numbers of rows here, are indexes of items.
    struct Hop {
        int source;
        int edge;
        int destination;
    };
    struct Condition {
        TokenRange tokens;
        /// Negative outside a quantifier.
        int quantifier;
        int repetition;
    };

    /// One repetition or more of a recursive quantifier.
    struct Walk {
        int source;
        int destination;
        std::shared_ptr<const Repetition> repetition;
    };

    std::vector<Item> items;
    std::vector<Walk> walks;
    std::vector<Hop> hops;
    /// Pairs of items of one table that must be different rows.
    std::vector<std::pair<int, int>> distinct;
    std::vector<Condition> conditions;
    /// By quantifier.
    std::vector<int> repetitions;
    /// The item for a variable and a repetition, which is zero outside a quantifier.
    std::map<std::pair<int, int>, int> bindings;
};

/// What a recursive quantifier repeats.
struct Repetition {
    /// The last two variables of the pattern are the vertices at its ends.
    struct Steps {
        Pattern pattern;
        std::vector<Join> joins;
    };

    int quantifier;
    Quantifier bounds;
    Path::Mode mode;
    bool is_shortest;
    /// The first one has the conditions on the path's first vertex too, so that no walk starts elsewhere.
    Steps first = {}, next = {};
    /// The table of both ends.
    const Element *vertices = nullptr;
};

/// Empty if the graph's edges allow no match.
std::vector<Join> joins_of(const Pattern &pattern, const Graph &graph, const Tokens &tokens);

} // namespace trickle::core
