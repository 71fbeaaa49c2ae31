"""A lower bound on what any scheduler pays for given work at given times: a linear program.

It knows the whole week. Its jobs move between sites at no cost, and are split at will. It rents
parts of nodes, which fetch in no time and go back at once. Its caches have no limit. It
keeps only what no scheduler can avoid:

- In each slot, the work on each data set is done at sites that may use it.
- Work beyond a site's own and prepaid GPUs is rented.
- What is rented is paid for while it boots, and does not grow during a shortage.
- A node fetches a data set before it works on it, so a site pays for as many copies as its busiest
  slot on that data set would fill nodes.
"""

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from tidelane.core.queries import transfer_from
from tidelane.model.specs.dataset import DatasetSpec
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.units import NEVER, SECOND
from tidelane.sim.tally import Tally

SLOT_S = 600
NODE_GPUS = 8


def least_cost(scenario, work):
    """Returns rent and transfer. `work` has a tally of GPUs for each data set's name, or None."""
    edges_s = np.arange(0, scenario.settings.until / SECOND + 1, SLOT_S)
    datasets = {d.name: d for d in scenario.declarations if isinstance(d, DatasetSpec)}
    pools = {p.labels["site"]: p for p in scenario.declarations if isinstance(p, PoolSpec)}
    own = [(dict(node.labels)["site"], len(node.devices)) for node in scenario.nodes.values()]
    sites = sorted({site for site, _ in own} | set(pools))
    slots, pairs = len(edges_s) - 1, len(work) * len(sites)
    copy_prices = [_copy_price(datasets.get(name), site) for name in work for site in sites]
    paid_for = [
        sum(gpus for at, gpus in own if at == site) + _prepaid_gpus(pools.get(site), edges_s)
        for site in sites
    ]

    # The unknowns: GPUs by data set, site and slot; rented and added GPUs by site and slot; copies.
    eye, kron = sparse.identity, sparse.kron
    by_site = kron(np.ones((1, len(work))), eye(len(sites) * slots))
    by_dataset = kron(eye(len(work)), kron(np.ones((1, len(sites))), eye(slots)))
    growth = kron(eye(len(sites)), eye(slots) - sparse.eye(slots, k=-1))
    limits = sparse.bmat(
        [
            [-by_dataset, None, None, None],
            [by_site, -eye(len(sites) * slots), None, None],
            [eye(pairs * slots), None, None, kron(eye(pairs), np.full((slots, 1), -NODE_GPUS))],
            [None, growth, -eye(len(sites) * slots), None],
        ]
    )
    demand = np.concatenate([tally.sums(edges_s) / SLOT_S for tally in work.values()])
    upper = np.concatenate([-demand, *paid_for, np.zeros(pairs * slots + growth.shape[0])])
    rents = np.repeat([pools[s].price * SLOT_S / 3600 if s in pools else 0 for s in sites], slots)
    boots = rents * np.repeat([pools[s].lead_time if s in pools else 0 for s in sites], slots)
    copies = [price or 0 for price in copy_prices]
    costs = np.concatenate([np.zeros(pairs * slots), rents, boots / SECOND / SLOT_S, copies])
    bounds = [(0, None)] * (pairs * slots)
    bounds += [(0, None if site in pools else 0) for site in sites for _ in range(slots)]
    bounds += [(0, 0 if short else None) for s in sites for short in _short(pools.get(s), edges_s)]
    bounds += [(0, 0 if price is None else None) for price in copy_prices]
    best = linprog(costs, limits, upper + 1e-6, bounds=bounds)
    assert best.success, best.message
    transfer = costs[-pairs:] @ best.x[-pairs:]
    return best.fun - transfer, transfer


def _copy_price(dataset, site):
    """None where it may not be used."""
    if dataset and dataset.usable_sites is not None and site not in dataset.usable_sites:
        return None
    if not dataset or dataset.folder_at(site):
        return 0
    fetches = (transfer_from(source, dataset.size, site) for source in dataset.by_key.values())
    return min(fetches).price_micro / 10**6


def _prepaid_gpus(pool, edges_s):
    gpus = Tally()
    for each in pool.simulate.prepaid if pool else ():
        gpus.add(each.at, each.at + each.lasts if each.lasts else NEVER, each.nodes * NODE_GPUS)
    return gpus.sums(edges_s) / SLOT_S


def _short(pool, edges_s):
    """For each slot, whether it and the one before lie within one shortage."""
    within = np.zeros(len(edges_s) - 1, bool)
    for each in pool.simulate.shortages if pool else ():
        from_s, to_s = each.at / SECOND, (each.at + each.lasts) / SECOND
        within |= (edges_s[:-1] - SLOT_S >= from_s) & (edges_s[1:] <= to_s)
    return within
