// What the unit tests share.
#pragma once

#include "core/error.hpp"
#include "core/memory.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

namespace trickle::core {

/// Frees everything at its end, as a memory context does. Each block is an allocation of its own, so that the
/// address sanitizer sees an overrun.
class Arena final : public Memory {
    void *do_allocate(std::size_t size, std::size_t) override { return blocks_.emplace_back(new char[size]).get(); }
    void do_deallocate(void *, std::size_t, std::size_t) override {}
    bool do_is_equal(const Memory &other) const noexcept override { return this == &other; }

    std::vector<std::unique_ptr<char[]>> blocks_;
};

/// The SQLSTATE of the error that `work` throws; empty if it throws none.
template <class Work>
std::string sqlstate_of(Work work) {
    try {
        work();
    } catch (const Error &error) {
        return error.sqlstate();
    }
    return "";
}

} // namespace trickle::core
