// Attention alone, over a batch of heads, for ctfast.attention.
#pragma once

#include "attention.h"
#include "team.h"

namespace ctfast::CTFAST_VARIANT {

// Calls body(scratch, positions, head, its number, rows), where rows(array) is the head's share.
template <class Body>
void each_batch_head(const AttentionCall& call, Body body) {
  const Positions positions(call.key_table, call.value_table, call.width, call.max_distance,
                            call.context, call.stride);
  const Masks masks(call.noise, call.stride);
  Scratch<Attention> scratch(call.threads, call.width, call.stride);
  Schedule(call.batch * call.heads, 1, call.threads).run([&](Index task, int slot, Team) {
    const Index b = task / call.heads;
    auto rows = [&](float* array) {
      return Rows{array + task * call.width * call.stride, call.stride};
    };
    const Head head{.queries = call.queries[b],
                    .keys = call.keys[b],
                    .q = rows(call.q),
                    .k = rows(call.k),
                    .v = rows(call.v),
                    .out = rows(call.out),
                    .lse = call.lse + task * call.stride,
                    .dropout = masks.dropout.at(0).at(b).at(task % call.heads),
                    .slice = {.skipped = call.first[b] / kLanes * kLanes}};
    body(scratch[slot], positions, head, task, rows);
  });
}

// Runs Attention::forward, which has the formula, for each head. q, k, v and out are
// [batch, heads, width, stride], and lse is [batch, heads, stride].
inline void attention_forward(const AttentionCall& call) {
  each_batch_head(call, [](Attention& attention, const Positions& positions, const Head& head,
                           Index, auto) { attention.forward(positions, head); });
}

// Runs Attention::backward for each head. Gradients have the shapes of their tensors, but each head
// adds to its own pair of tables, [batch, heads, key or value, max_distance + 1, width].
inline void attention_backward(const AttentionCall& call, const AttentionGrads& grads) {
  const Index table = (call.max_distance + 1) * call.width;
  each_batch_head(call, [&](Attention& attention, const Positions& positions, const Head& head,
                            Index task, auto rows) {
    float* tables = grads.tables + 2 * task * table;
    attention.backward(
        positions, head,
        {rows(grads.out), rows(grads.q), rows(grads.k), rows(grads.v), tables, tables + table});
  });
}

}  // namespace ctfast::CTFAST_VARIANT
