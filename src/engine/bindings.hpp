#pragma once

#include "engine/delta_scan.hpp"
#include "plan/circuit.hpp"

namespace trickle::engine {

/// What the inputs of a circuit's blocks are in one refresh.
struct Bindings {
    const plan::Circuit *circuit;
    /// One for each source, then one for each stage. More may follow.
    pg::Vector<DeltaInput> inputs;

    int index_of_table(Oid table) const {
        const pg::Vector<plan::Source> &sources = circuit->sources;
        return static_cast<int>(std::ranges::find(sources.span(), table, &plan::Source::table) -
                                sources.span().begin());
    }
    int index_of(const plan::Stage &stage) const { return circuit->sources.size() + stage.number; }
    /// Negative for functions.
    int index_of(const plan::Input &input) const {
        return input.stage ? index_of(*input.stage) : OidIsValid(input.table) ? index_of_table(input.table) : -1;
    }

    bool has_changes(const plan::Input &input) const {
        return index_of(input) >= 0 && inputs[index_of(input)].has_changes();
    }
    bool has_changes(const plan::Linear &rows) const {
        return std::ranges::any_of(rows.span(), [&](const plan::Block &block) {
            return std::ranges::any_of(block.inputs.span(),
                                       [&](const plan::Input &input) { return has_changes(input); });
        });
    }
};

} // namespace trickle::engine
