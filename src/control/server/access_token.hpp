#pragma once

#include "pg/values/options.hpp"

namespace trickle::control {

struct AccessToken {
    Oid role;
    /// If it has any key, the token is good only for live queries.
    pg::Options scope;
};

/// Who has made an access token or a token issuer. Neither outlasts its maker's rights.
struct Maker {
    Oid role;
    /// The roles by whose login it was made.
    pg::Vector<Oid> logins;
    /// The role that had become `role`, and has to stay able to.
    Oid member;

    /// Raises if the session has outlasted one of its logins.
    static Maker of_session();
    /// Raises unless the current role may SET ROLE to this one. `what` is what it is making.
    static void require_right_to(Oid other, const char *what);
    /// Whether the maker could still log in to this database, and become that role.
    bool may_act_as(Oid other) const;
};

struct Admission {
    /// Empty if it is refused.
    std::optional<AccessToken> token = {};
    /// Why a JWT is, in words for its bearer.
    const char *problem = nullptr;
};

/// Admits an access token of this database's that is in force, or a JWT that one of its token issuers accepts.
/// `is_poll` is for a stream that is open already.
Admission find_access_token(std::string_view token, bool is_poll);

bool has_access_tokens();

} // namespace trickle::control
