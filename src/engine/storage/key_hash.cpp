#include "engine/storage/key_hash.hpp"

#include "core/hash.hpp"
#include "pg/trees/expressions.hpp"

namespace trickle::engine {

KeyColumns::KeyColumns(std::span<const pg::ColumnType> types, std::span<SortGroupClause *const> clauses)
    : shape_(types) {
    for (std::size_t i = 0; i < types.size(); i++) {
        TypeCacheEntry *type = lookup_type_cache(types[i].type, TYPECACHE_EQ_OPR | TYPECACHE_HASH_PROC_FINFO);
        bool is_own = clauses.empty() || type->eq_opr == clauses[i]->eqop;
        Key &key = keys_.push_back({{},
                                    is_own && OidIsValid(type->hash_proc) ? &type->hash_proc_finfo : nullptr,
                                    is_own && pg::equal_means_identical(types[i])});
        if (!clauses.empty())
            fmgr_info(get_opcode(clauses[i]->eqop), &key.equal);
    }
}

int64 KeyColumns::hash(Row keys) const {
    core::Digest digest;
    for (int i = 0; i < keys_.size(); i++) {
        if (keys.nulls[i])
            digest.add(std::string_view());
        else if (keys_[i].hash)
            digest.add(DatumGetUInt32(FunctionCall1Coll(keys_[i].hash, shape_.type(i).collation, keys.values[i])));
        else if (keys_[i].can_hash_image)
            digest.add(shape_.hash(keys, {&i, 1}));
        else if (shape_.type(i).type == TSVECTOROID)
            digest.add(OidOutputFunctionCall(F_TSVECTOROUT, keys.values[i]));
    }
    return static_cast<int64>(digest.value());
}

bool KeyColumns::same(Row a, Row b) const {
    for (int i = 0; i < keys_.size(); i++)
        if (a.nulls[i] != b.nulls[i] ||
            (!a.nulls[i] &&
             !DatumGetBool(FunctionCall2Coll(&keys_[i].equal, shape_.type(i).collation, a.values[i], b.values[i]))))
            return false;
    return true;
}

} // namespace trickle::engine
