#pragma once

#include "engine/joins/delta_scan.hpp"
#include "plan/circuit.hpp"

namespace trickle::engine {

/// What the inputs of a circuit's blocks are in one refresh.
struct Bindings {
    const plan::Circuit *circuit;
    /// One for each source, then one for each stage. More may follow.
    pg::Vector<DeltaInput> inputs;
    /// The inputs of blocks that have a delta of their own for now.
    struct Narrowed {
        const plan::Input *input;
        int index;
    };
    pg::Vector<Narrowed> narrowed = {};
    /// For each threshold that has moved, what holds for the rows that can tell its two values apart.
    struct Range {
        const plan::Input *input;
        Node *condition;
    };
    pg::Vector<Range> ranges = {};

    int index_of_table(Oid table, bool with_children) const {
        auto is_it = [&](const plan::Source &source) {
            return source.table == table && source.with_children == with_children;
        };
        return static_cast<int>(std::ranges::find_if(circuit->sources, is_it) - circuit->sources.begin());
    }
    int index_of(const plan::Stage &stage) const { return circuit->sources.size() + stage.number; }
    /// Negative for functions.
    int index_of(const plan::Input &input) const {
        if (const Narrowed *own = std::ranges::find(narrowed, &input, &Narrowed::input); own != narrowed.end())
            return own->index;
        return input.stage               ? index_of(*input.stage)
               : OidIsValid(input.table) ? index_of_table(input.table, input.with_children)
                                         : -1;
    }

    /// Not for functions.
    DeltaInput &of(const plan::Input &input) const { return inputs[index_of(input)]; }
    DeltaInput &of(const plan::Stage &stage) const { return inputs[index_of(stage)]; }

    bool has_changes(const plan::Input &input) const { return index_of(input) >= 0 && of(input).has_changes(); }
    /// Whether the tables of some inputs lack their changes.
    bool is_behind(const plan::Linear &rows) const {
        return std::ranges::any_of(rows.span(), [&](const plan::Block &block) {
            return std::ranges::any_of(block.inputs.span(), [&](const plan::Input &input) {
                return index_of(input) >= 0 && of(input).is_behind();
            });
        });
    }
    bool has_changes(const plan::Linear &rows) const {
        return std::ranges::any_of(rows.span(), [&](const plan::Block &block) {
            return std::ranges::any_of(block.inputs.span(),
                                       [&](const plan::Input &input) { return has_changes(input); });
        });
    }
};

} // namespace trickle::engine
