// Stages that keep the server's answer to a subquery for each outer row.
#pragma once

#include "engine/evaluator.hpp"

namespace trickle::engine {

/// All the rows that the stage should have.
Query *all_answers(const plan::Stage &stage, const Bindings &bindings);
/// The same, with every row that could be in an answer in the place of another, and without the flags.
Query *all_candidates(const plan::Stage &stage, const Bindings &bindings);

/// Adds to `change` how the stage's rows have changed with its inputs. It writes nothing.
void change_answers(const plan::Stage &stage, const Locator &locator, Evaluator &evaluator, Delta &change);

} // namespace trickle::engine
