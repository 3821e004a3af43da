// Carries a definition through a dump: a stream table's in its rule, a stream's or a property graph's in its view, and
// a live query's in its function. Each holds one constant of the type trickle.definition, whose text is a JSON object
// with the number of its format.
//
// Any role can read such a constant in the catalog, and some definitions have secrets or change without DDL. Their
// constant only refers to its relation, and the type's output function describes the relation to whoever prints it, as
// it is then and as far as that role may know. A restore reads the description in as a constant of the same type. A
// handler of DDL then stores what it says, and puts the reference back before anyone else can see it.
#pragma once

#include "pg/values/options.hpp"

namespace trickle::pg {

/// Empty for a relation that is not of its kind. It reads under `snapshot`, which is that of the rest of a dump.
using Describer = std::optional<Json> (*)(Oid relation, Snapshot snapshot, bool with_secrets);
void add_describer(Describer describer);

// The text of a constant.
const char *reference_to(Oid relation);
const char *carried_text(Json description);

Node *carrier_of(const char *text);

/// The description in an expression that holds one. Empty for a reference, or for anything else. Raises if it is in a
/// later format than this release knows.
std::optional<Options> read_carrier(Node *expression, const char *of_what);

} // namespace trickle::pg
